"""Ray workers' spans come back into the driver's profile, and Ray behaves as without us.

The cluster's driver is a process of its own. Each test is sent there, and runs there.
"""

import asyncio
import faulthandler
import functools
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path

import cloudpickle
import loopback_ray
import pytest

import export
import instrument
from datapipes import IterableWrapper
from instrument import record_function

_drivers = []


@pytest.fixture(scope="module", autouse=True)
def driver(tmp_path_factory):
    environment = loopback_ray.environment(tmp_path_factory.mktemp("home"))
    spawn = multiprocessing.get_context("spawn")
    # pytest's own folders are too deep for the path of a socket.
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder,
        ProcessPoolExecutor(1, spawn) as process,
    ):
        _drivers.append(process)
        send(lambda: os.environ.update(environment, RAY_TMPDIR=folder))
        yield
        send(lambda: __import__("ray").shutdown())


def send(function):
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    # The process cannot import this file, so the function is rebuilt there and then called.
    call = "__import__('pickle').loads(data)()"
    return _drivers[0].submit(eval, call, {"data": cloudpickle.dumps(function)}).result()


def start(ray):
    if not ray.is_initialized():
        ray.init(num_cpus=2, include_dashboard=False, object_store_memory=100 << 20)


def on_driver(test, started=True):
    def run():
        import ray

        faulthandler.dump_traceback_later(150, exit=True)
        try:
            if started:
                start(ray)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", instrument.ProfilingWarning)
                test(ray)
        except Exception:  # Ray's own do not pickle
            raise AssertionError(traceback.format_exc()) from None
        finally:
            faulthandler.cancel_dump_traceback_later()
        assert not [w.message for w in caught if w.category is instrument.ProfilingWarning]

    return lambda: send(run)


def named(prof, name):
    return [event for event in prof.events() if event.name == name]


def lineage(event):
    return [] if event is None else [event.name, *lineage(event.cpu_parent)]


def counts(prof):
    return Counter(event.name for event in prof.events())


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@functools.partial(on_driver, started=False)
def test_a_profile_may_begin_before_ray_does(ray):
    prof = instrument.enable()
    start(ray)
    assert ray.util.get_node_ip_address() == "127.0.0.1"

    @ray.remote
    def inner(x):
        with record_function("work"):
            return x + 1

    @ray.remote
    def outer(x):
        return ray.get(inner.remote(x))

    with instrument.tags(epoch=3), record_function("driver"):
        assert ray.get(outer.remote(ray.put(1))) == 2
    instrument.disable()
    [work] = named(prof, "work")
    assert lineage(work) == ["work", "inner", "outer", "driver"]
    assert work.tags == {"epoch": 3}
    assert len({event.pid for event in prof.events()}) == 3


@on_driver
def test_tasks_behave_as_before_and_after(ray):
    state = [1]

    @ray.remote(num_returns=2)
    def pair(a, *, b=2):
        return a * state[0], b

    @ray.remote
    def count(n):
        for i in range(n):
            with record_function("item"):
                pass
            yield i

    @ray.remote
    def fail():
        raise KeyError(42)

    def behaviour():
        with pytest.raises(TypeError) as refused:
            pair.remote(1, c=3)
        with pytest.raises(KeyError) as failed:
            ray.get(fail.remote())
        return (
            ray.get(pair.remote(1, b=5)),
            ray.get(pair.options(num_returns=1).remote(1)),
            [ray.get(each) for each in count.remote(3)],
            ray.get(count.options(num_returns=2).remote(2)),
            (str(refused.value), failed.value.cause.args, str(failed.value).partition("(pid")[0]),
        )

    before, submit = behaviour(), type(pair)._remote
    state[0] = 100  # Ray captured it at the first call
    with instrument.profile() as prof:
        assert behaviour() == before
        with instrument.recording(False):
            ray.get(pair.remote(1))
    assert behaviour() == before
    assert type(pair)._remote is submit
    assert counts(prof) == {"pair": 2, "count": 2, "item": 5, "fail": 1}
    assert all(lineage(event) == ["item", "count"] for event in named(prof, "item"))
    assert [(e.outcome, e.error) for e in named(prof, "fail")] == [("error", "KeyError")]


@on_driver
def test_actors_made_earlier_are_profiled(ray):
    @ray.remote
    class Plain:
        total = 0

        def add(self, n):
            self.total += n
            return self.total

        def count(self):
            yield 0
            yield 1

        @staticmethod
        def static(x):
            return x

        @classmethod
        def of_class(cls, x):
            return cls.total + x

    @ray.remote
    class Async:
        async def nap(self, name):
            with record_function(name):
                await asyncio.sleep(0.05)
            return name

        async def count(self):
            for i in range(2):
                yield i

        def plain(self):
            return 1

    plain, napper = Plain.remote(), Async.remote()
    assert ray.get(plain.add.remote(1)) == 1
    with instrument.profile() as prof:
        naps = []
        for name in "ab":
            with record_function(f"for {name}"):
                naps.append(napper.nap.remote(name))
        assert ray.get(naps) == ["a", "b"]
        assert ray.get([plain.add.remote(n=2), napper.plain.remote()]) == [3, 1]
        assert ray.get([plain.static.remote(4), plain.of_class.remote(5)]) == [4, 5]
        for actor in (plain, napper):
            assert [ray.get(each) for each in actor.count.remote()] == [0, 1]
        with pytest.raises(TypeError, match="'n'"):
            plain.add.remote()
    assert ray.get([plain.add.remote(1), plain.of_class.remote(5)]) == [4, 5]
    for name in "ab":
        assert lineage(*named(prof, name)) == [name, "Async.nap", f"for {name}"]
    once = ("Plain.add", "Plain.count", "Plain.static", "Plain.of_class", "Async.plain")
    assert [counts(prof)[name] for name in once] == [1] * 5
    assert [e.outcome for e in named(prof, "Async.count")] == ["ok", "ok", "exhausted"]


@on_driver
def test_parallel_map_runs_on_ray(ray):
    def square(x):
        if x < 0:
            raise KeyError(x)
        return x * x

    with instrument.RayExecutor() as executor:
        pipe = IterableWrapper(range(8)).parallel_map(square, executor=executor)
        with instrument.profile() as prof:
            assert list(pipe) == [x * x for x in range(8)]
        with pytest.raises(KeyError, match="-1"):
            list(IterableWrapper([1, -1]).parallel_map(square, executor=executor))
    work = named(prof, "square")
    assert sorted(event.step for event in work) == list(range(8))
    assert os.getpid() not in {event.pid for event in work}
    assert all(lineage(e) == ["square", "ray_task", "ParallelMapper(square)"] for e in work)
    assert prof.capture().catalog.stages[-1].work.totals.spans == 8
    assert "ParallelMapper(square)" in prof.report()


@on_driver
def test_a_workers_own_pipeline_is_recorded(ray):
    @ray.remote(max_concurrency=3)
    class Loader:
        def load(self, kind):
            return list(IterableWrapper([-1, -2]).parallel_map(abs, 1, kind, start_method="fork"))

    loader = Loader.remote()
    with instrument.profile() as prof:
        assert ray.get([loader.load.remote("thread") for _ in range(6)]) == [[1, 2]] * 6
        assert ray.get(loader.load.remote("process")) == [1, 2]
    assert (counts(prof)["Loader.load"], counts(prof)["abs"]) == (7, 14)
    assert len({event.pid for event in named(prof, "abs")}) == 2


@on_driver
def test_the_executor_keeps_the_contract(ray):
    with pytest.raises(ValueError, match="max_workers"):
        instrument.RayExecutor(0)
    with instrument.RayExecutor() as executor:
        assert list(executor.map(pow, [2, 3], [2, 2])) == [4, 9]
        assert type(executor.submit(int, "x").exception()) is ValueError
        last = executor.submit(int, "11", base=2)
    assert last.done() and last.result() == 3
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(int)
    executor = instrument.RayExecutor(resources={"absent": 1})
    stuck = executor.submit(int)
    executor.shutdown(cancel_futures=True)
    assert stuck.cancelled() and wait([stuck], 0).done


@on_driver
def test_profiles_nest_add_up_and_store_many_spans(ray):
    @ray.remote
    def spans(name, n):
        for _ in range(n):
            with record_function(name):
                pass

    with tempfile.TemporaryDirectory() as folder:
        outer = instrument.profile(directory=folder)
        with outer:
            ray.get([spans.remote("early", 20_000) for _ in range(3)])
            with instrument.profile(mode="summary", threads="current") as inner:
                ray.get(spans.remote("late", 2))
        ray.get(spans.remote("between", 1))
        with outer:
            ray.get(spans.remote("again", 1))
        stored = export.read_parquet(export.to_parquet(outer, Path(folder, "p.parquet")))
        for each in (outer, instrument.load(folder), stored):
            names = Counter(each.capture().table()["name"].to_pylist())
            assert names == {"spans": 5, "early": 60_000, "late": 2, "again": 1}
    assert {row.key: row.count for row in inner.key_averages()} == {"spans": 1, "late": 2}

    with instrument.profile(max_bytes=300_000) as small:
        ray.get(spans.remote("many", 50_000))
    assert small.dropped > 0 and len(small.events()) + small.dropped == 50_001
    store = ray._private.worker.global_worker.gcs_client
    eventually(lambda: not store.internal_kv_keys(b"", b"pipespan"))
    eventually(lambda: not ray.get(ray.remote(lambda: instrument.is_enabled()).remote()))


@on_driver
def test_a_killed_worker_loses_no_finished_span(ray):
    @ray.remote
    class Victim:
        def pid(self):
            return os.getpid()

        def hang(self):
            time.sleep(600)

    victim, survivor = Victim.remote(), Victim.remote()
    with instrument.profile() as prof:
        pids = ray.get([victim.pid.remote(), survivor.pid.remote()])
        hung, _ = victim.hang.remote(), survivor.hang.remote()
        eventually(lambda: counts(prof)["Victim.hang"] == 2)
        os.kill(pids[0], signal.SIGKILL)
        with pytest.raises(ray.exceptions.RayActorError):
            ray.get(hung)
    ray.kill(survivor)
    assert sorted(event.pid for event in named(prof, "Victim.pid")) == sorted(pids)
    assert [event.outcome for event in named(prof, "Victim.hang")] == ["open"] * 2


@on_driver
def test_a_worker_without_pipespan_still_works(ray):
    @ray.remote
    class Bare:
        def __init__(self):
            sys.modules["instrument"] = None

        def echo(self, x):
            return x

    with instrument.profile() as prof:
        assert ray.get(Bare.remote().echo.remote(1)) == 1
    assert not prof.events()


@on_driver
def test_ray_datas_mapped_functions_have_spans(ray):
    import ray.data

    def double(row):
        return {"id": row["id"] * 2}

    def twice(batch):
        with record_function("inside"):
            pass
        yield from (batch, batch)

    class Shift:
        async def __call__(self, batch):
            return {"id": batch["id"] + 1}

    rows = ray.data.range(4, override_num_blocks=2).map(double).map_batches(twice, batch_size=None)
    rows = rows.map_batches(Shift, batch_size=None, compute=ray.data.ActorPoolStrategy(size=1))
    with instrument.profile() as prof, record_function("driver"):
        assert sorted(row["id"] for row in rows.take_all()) == [1, 1, 3, 3, 5, 5, 7, 7]
    assert (counts(prof)["double"], counts(prof)["twice"]) == (4, 2)
    assert all(event.cpu_parent.name == "twice" for event in named(prof, "inside"))
    assert named(prof, "Shift")
    assert {lineage(event)[-1] for event in prof.events()} == {"driver"}
    assert "Map(double)" in named(prof, "double")[0].cpu_parent.name


@on_driver
def test_spans_outlive_the_cluster(ray):
    with instrument.profile() as prof:
        ray.get(ray.remote(max_calls=1)(lambda: 1).remote())
        ray.shutdown()
    assert [event.name[:8] for event in prof.events()] == ["<lambda>"]
