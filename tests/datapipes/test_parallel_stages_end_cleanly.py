import dataclasses
import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor

import made_up
import pytest
from workloads import by_name, eventually, identity, is_running, nap, rows, with_pid

import instrument
from datapipes import IterableWrapper, IterDataPipe
from instrument.diagnosis import results

KINDS = ["prefetch", "threadpool_map", "thread", "process", "thread executor", "process executor"]


@pytest.fixture(params=KINDS)
def parallel(request):
    """`parallel(pipe, fn)` maps with at most four items in flight, and leaves nothing behind."""
    kind, threads = request.param, set(threading.enumerate())
    children = set(multiprocessing.active_children())
    if kind == "prefetch":
        yield lambda pipe, fn: pipe.map(fn).prefetch(4)
    elif kind == "threadpool_map":
        yield lambda pipe, fn: pipe.threadpool_map(fn, scheduled_tasks=4, thread_name_prefix="t")
    elif kind in ("thread", "process"):
        yield lambda pipe, fn: pipe.parallel_map(fn, workers=2, kind=kind)
    else:
        with (ThreadPoolExecutor if "thread" in kind else ProcessPoolExecutor)(2) as executor:
            yield lambda pipe, fn: pipe.parallel_map(fn, executor=executor)
    assert set(threading.enumerate()) <= threads
    assert set(multiprocessing.active_children()) <= children


def test_order_closures_and_a_second_epoch(parallel):
    offset = 5
    pipe = parallel(IterableWrapper(range(60)), lambda item: item + offset)
    assert list(pipe) == list(pipe) == list(range(5, 65))
    assert len(pipe) == 60


def test_work_in_flight_is_bounded(parallel):
    taken = []
    iterator = iter(parallel(IterableWrapper(range(99)).map(taken.append), identity))
    for given in range(1, 6):
        next(iterator)
        time.sleep(0.02)
        assert len(taken) <= given + 4
    iterator.close()


@pytest.mark.parametrize("error", [KeyError(42), SystemExit(3)])
@pytest.mark.parametrize("in_source", [False, True])
def test_an_error_comes_at_its_items_place_with_its_traceback(parallel, error, in_source):
    kind, args = type(error), error.args

    def explode(item):
        if item == 7:
            raise kind(*args)
        return item

    source, got = IterableWrapper(range(20)), []
    pipe = parallel(source.map(explode), identity) if in_source else parallel(source, explode)
    with pytest.raises(type(error)) as caught:
        got.extend(iter(pipe))
    assert got == list(range(7))
    assert caught.value.args == error.args
    assert "in explode" in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("method", ["prefetch", "threadpool_map"])
def test_a_frozen_exception_arrives_as_it_is(method):
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        code: int

    def explode(item):
        raise Frozen(item)

    source = IterableWrapper([3])
    pipe = (
        source.map(explode).prefetch() if method == "prefetch" else source.threadpool_map(explode)
    )
    with pytest.raises(Frozen):
        list(pipe)


def test_an_exception_as_data_stays_data(parallel):
    got = list(parallel(IterableWrapper(range(2)), lambda item: StopIteration(item)))
    assert [type(item) for item in got] == [StopIteration] * 2


def test_break_leaves_nothing(parallel):
    for item in parallel(IterableWrapper(range(10**9)), nap).map(identity):
        if item == 3:
            break
    assert item == 3


def test_items_link_to_their_makers_with_keys_tags_and_steps(parallel):
    pipe = parallel(IterableWrapper("abcdef").with_key(str), nap).named("queue").batch(2)
    with instrument.profile() as prof, instrument.tags(split="train"):
        list(pipe)
    spans = {row["span_id"]: row for row in rows(prof)}
    delivered = rows(prof, name="queue", scope="datapipe", outcome="ok")
    makers = [spans[row["link_id"]] for row in delivered]
    assert [row["key"] for row in delivered] == [row["key"] for row in makers] == list("abcdef")
    assert [row["step"] for row in makers] == [0, 0, 1, 1, 2, 2]
    assert all(row["tags"] == '{"split":"train"}' for row in makers)
    assert all(row["tid"] != delivered[0]["tid"] for row in makers)
    assert all(row["duration_ns"] >= 2e6 for row in makers)
    queue = by_name(prof)["queue"]
    assert queue.items == 6 and queue.mean_occupancy is not None


def test_the_guard_travels(parallel):
    with instrument.profile() as prof, instrument.recording(False):
        list(parallel(IterableWrapper(range(5)), identity))
    assert not prof.function_events


def test_waits_on_both_sides_of_a_queue():
    def make_late(item):
        eventually(lambda: len(taken) == item)
        return nap(item, 0.01)

    def take_late(item):
        eventually(lambda: len(made) >= min(20, item + 4))
        return nap(item, 0.01)

    taken, made, numbers = [], [], IterableWrapper(range(20))
    with instrument.profile() as prof:
        for item in numbers.map(make_late).prefetch(4).named("empty"):
            taken.append(item)
        list(numbers.map(lambda n: made.append(n) or n).prefetch(4).named("full").map(take_late))
    empty, full = by_name(prof)["empty"], by_name(prof)["full"]
    assert empty.queue_wait_ns > 0 and full.queue_full_ns > 0
    assert empty.mean_occupancy <= 1 < full.mean_occupancy


@pytest.mark.parametrize("kind", ["thread", "process"])
def test_unordered_results_overtake(kind, tmp_path):
    def first_waits(item):
        eventually(lambda: item or (tmp_path / "go").exists(), 60)
        return item

    items = iter(IterableWrapper(range(4)).parallel_map(first_waits, 2, kind, ordered=False))
    assert [next(items) for _ in range(3)] == [1, 2, 3]
    (tmp_path / "go").touch()
    assert list(items) == [0]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_other_start_methods(method):
    pipe = IterableWrapper(range(6)).parallel_map(
        lambda item: with_pid(item), 2, "process", start_method=method
    )
    with instrument.profile() as prof:
        got = list(pipe)
    assert [item for item, _ in got] == list(range(6))
    assert {row["pid"] for row in rows(prof, scope="function")} == {pid for _, pid in got}


def test_large_items_go_both_ways():
    pipe = IterableWrapper([bytes(4 << 20)] * 6).parallel_map(identity, 2, "process")
    assert list(map(len, pipe)) == [4 << 20] * 6


@pytest.mark.parametrize(
    ("die", "how"),
    [(lambda: os.kill(os.getpid(), signal.SIGKILL), "signal 9"), (lambda: os._exit(4), "code 4")],
)
def test_a_dead_worker_raises_at_its_item(die, how):
    got = []
    with pytest.raises(RuntimeError, match=f"died with .*{how}"):
        pipe = IterableWrapper(range(50))
        got.extend(iter(pipe.parallel_map(lambda n: die() if n == 9 else n, 2, "process")))
    assert got == list(range(9))
    assert not multiprocessing.active_children()


def test_what_cannot_be_pickled_is_an_error():
    class Awkward(Exception):
        def __init__(self, a, b):
            super().__init__(f"{a} and {b}")

    def fail(item):
        raise Awkward(1, 2)

    source = IterableWrapper([1])
    with pytest.raises(TypeError, match="pickle"):
        list(source.parallel_map(lambda item: threading.Lock(), 1, "process"))
    with pytest.raises(TypeError, match="pickle"):
        list(source.map(lambda item: threading.Lock()).parallel_map(identity, 1, "process"))
    with pytest.raises(RuntimeError, match="Awkward: 1 and 2"):
        list(source.parallel_map(fail, 1, "process"))


def test_close_does_not_wait_for_a_blocked_source():
    release, threads = threading.Event(), set(threading.enumerate())

    class Blocking(IterDataPipe):
        def __iter__(self):
            yield 1
            release.wait()

    iterator = iter(Blocking().prefetch(2))
    next(iterator)
    iterator.close()  # would hang here
    release.set()
    eventually(lambda: set(threading.enumerate()) <= threads)


def test_close_stops_busy_processes():
    pipe = IterableWrapper(range(9)).parallel_map(first_only, 2, "process")
    iterator = iter(pipe)
    next(iterator)
    iterator.close()
    assert not multiprocessing.active_children()


def first_only(item):
    return item and nap(item, 999)


@pytest.mark.parametrize("prefetches", [1, 2])
def test_close_reaches_a_pool_that_a_prefetch_waits_for(prefetches):
    threads = set(threading.enumerate())
    pipe = IterableWrapper(range(9)).parallel_map(first_only, 2, "process").map(identity)
    for _ in range(prefetches):
        pipe = pipe.prefetch(2)
    iterator = iter(pipe)
    next(iterator)
    iterator.close()
    eventually(lambda: set(threading.enumerate()) <= threads)
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("shared_by", ["fork", "the user"])
def test_close_spares_a_pool_that_another_reader_goes_on_with(shared_by):
    class Lasting(IterDataPipe):
        def __init__(self, source):
            self.source, self.stream = source, None

        def __iter__(self):
            self.stream = self.stream or iter(self.source)
            yield from iter(lambda: next(self.stream, None), None)

    threads = set(threading.enumerate())
    pool = IterableWrapper(range(6)).parallel_map(functools.partial(nap, seconds=0.05), 1)
    first, second = pool.fork(2) if shared_by == "fork" else [Lasting(pool)] * 2
    iterator = iter(first.prefetch(2))
    next(iterator)
    iterator.close()
    eventually(lambda: "prefetch" not in {each.name for each in {*threading.enumerate()} - threads})
    assert list(second)[-1:] == [5]


def test_a_forked_child_gets_an_error_and_the_parent_goes_on(python):
    python("""
        import os, time
        from concurrent.futures import ThreadPoolExecutor
        from datapipes import IterableWrapper

        def work(item):
            time.sleep(0.3 * (item == 1))  # so that the child has to wait
            return item

        source = IterableWrapper(range(50))
        for pipe in (
            source.map(work).prefetch(2),
            source.parallel_map(work, 2),
            source.parallel_map(work, 2, "process", start_method="fork"),
            source.parallel_map(work, executor=ThreadPoolExecutor(2)),
        ):
            iterator = iter(pipe)
            next(iterator)
            if os.fork() == 0:
                try:
                    list(iterator)
                except RuntimeError as error:
                    os._exit(0 if "forked child" in str(error) else 1)
                os._exit(2)
            assert os.wait()[1] == 0
            assert list(iterator) == list(range(1, 50))
    """)


@pytest.mark.parametrize("stage", ["map(work).prefetch(99)", "threadpool_map(work)"])
def test_threads_finish_their_item_before_python_exits(python, stage):
    result = python(f"""
        import os, threading, time
        from datapipes import IterableWrapper

        begun = threading.Semaphore(0)

        def work(item):
            os.write(1, b"(")
            begun.release()
            time.sleep(0.2)
            os.write(1, b")")

        iterator = iter(IterableWrapper(range(999)).{stage})
        next(iterator)
        begun.acquire(), begun.acquire()
    """)
    assert 1 < result.stdout.count("(") == result.stdout.count(")") < 99 and not result.stderr


def test_a_programs_sigterm_handler_does_not_hold_up_its_exit(python):
    source = """
        import signal
        from datapipes import IterableWrapper

        signal.signal(signal.SIGTERM, lambda *_: print("checkpoint"))
        pipe = IterableWrapper(range(9)).parallel_map(abs, 2, "process", start_method="fork")
        iterator = iter(pipe)
        [next(iterator) for _ in range(8)]
    """
    assert python(source, timeout=30).stdout == ""


def test_a_workers_subprocess_still_hears_ctrl_c():
    def interrupt(_):
        return subprocess.run(["sh", "-c", "kill -INT $$; exit 0"], check=False).returncode

    assert list(IterableWrapper([0]).parallel_map(interrupt, 1, "process")) == [-signal.SIGINT]


@pytest.mark.skipif(sys.platform != "linux", reason="needs F_SETSIG")
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_worker_that_holds_the_gil_dies_with_its_parent(method):
    source = f"""if True:
        import os
        from datapipes import IterableWrapper

        def work(item):
            print(os.getpid(), flush=True)
            return sum(range(10**11))

        list(IterableWrapper([0]).parallel_map(work, 2, "process", start_method={method!r}))
    """
    with subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE) as run:
        worker = int(run.stdout.readline())
        run.kill()
    eventually(lambda: not is_running(worker))


def test_threadpool_map_takes_the_executors_keywords():
    local, source = threading.local(), IterableWrapper(range(3))
    pipe = source.threadpool_map(
        lambda _: (threading.current_thread().name, local.value),
        max_workers=1,
        thread_name_prefix="decode",
        initializer=setattr,
        initargs=(local, "value", 7),
    )
    assert list(pipe) == [("decode_0", 7)] * 3
    with pytest.raises(BrokenExecutor) as caught:
        list(source.threadpool_map(identity, initializer=lambda: 1 / 0))
    assert type(caught.value.__cause__) is ZeroDivisionError


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_leaves_no_process(signal_number):
    source = """if True:
        import multiprocessing, time
        from datapipes import IterableWrapper
        pipe = IterableWrapper(range(9)).parallel_map(lambda n: time.sleep(n * 999), 2, "process")
        for _ in pipe.prefetch(1):
            print(*[child.pid for child in multiprocessing.active_children()], flush=True)
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", source], **pipes, start_new_session=True) as run:
        workers = [int(pid) for pid in run.stdout.readline().split()]
        (os.killpg if signal_number == signal.SIGINT else os.kill)(run.pid, signal_number)
        errors = run.communicate(timeout=60)[1]
    assert len(workers) == 2 and run.returncode == -signal_number
    assert errors.count(b"KeyboardInterrupt") == (signal_number == signal.SIGINT)
    eventually(lambda: not any(map(is_running, workers)))


@pytest.mark.parametrize(
    ("own", "shown"), [(10, "waiting 80%, bottleneck decode]"), (960, "waiting 4%]")]
)
def test_the_progress_bar_shows_the_diagnosis_of_its_own_epoch(own, shown, capsys, monkeypatch):
    def diagnose(capture):
        seen.append(real(capture))
        return verdict

    pipe = IterableWrapper(range(30)).map(nap).progress(ncols=200)
    list(pipe)
    bar = made_up.read(made_up.work("ProgressBar", inputs=["decode"]), 40, own)
    verdict = made_up.diagnose([bar, made_up.work("decode", 40)])
    seen, real = [], results.Diagnosis
    monkeypatch.setattr(results, "Diagnosis", diagnose)
    assert list(pipe) == list(range(30))
    last = capsys.readouterr().err.split("\r")[-1]
    assert "30/30" in last and shown in last
    items = {site.name: site.totals.sums.items for site in seen[-1].costs}
    assert "ProgressBar" in items and 29 <= items["Mapper(nap)"] <= 30
