"""Whatever else happens meanwhile, the loop gets its items, and nothing crashes or leaks."""

import gc
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from workloads import counts, identity, items, rows

import export
import instrument
from datapipes import IterableWrapper
from instrument import profile, record_function
from instrument.base import hooks, warning
from instrument.writing import registry


@pytest.fixture
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def spanned(item):
    with record_function("inner"):
        return item


@pytest.mark.parametrize("when", ["opening", "closing"])
def test_a_finalizer_inside_our_lock_can_wait_for_a_thread_that_records(when, monkeypatch):
    def work():
        got.extend(IterableWrapper(range(50)).map(spanned))
        instrument.is_enabled()

    class Loader:
        def __del__(self):
            thread.start()
            thread.join(20)
            got.append(thread.is_alive())

    def collect(sessions):
        if (len(sessions) == 2) == (when == "opening"):
            garbage.clear()

    got, garbage, thread = [], [Loader()], threading.Thread(target=work)
    monkeypatch.setattr(registry._lock_if_free, "seconds", 0.5)
    monkeypatch.setattr(warning, "_given", set())
    with profile() as prof:
        monkeypatch.setattr(hooks, "sessions_changed", [*hooks.sessions_changed, collect])
        with pytest.warns(match="a span was not recorded: .* held up"), profile():
            pass
        with ThreadPoolExecutor() as pool:
            pool.submit(spanned, 0).result()
    assert got == [*range(50), False] and counts(prof) == {"inner": 1}


@pytest.mark.parametrize("enabled", [True, False])
def test_collection_pauses_while_a_profile_opens_but_not_in_a_child(enabled, python):
    python(
        f"""
        import gc, os, threading, instrument
        from instrument.base import hooks
        def fork():
            if (pid := os.fork()) == 0:
                os._exit(gc.isenabled())
            seen.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        def look(sessions):
            if not seen:
                seen.append(gc.isenabled())
                (thread := threading.Thread(target=fork)).start()
                thread.join()
        seen = []
        {enabled} or gc.disable()
        with instrument.profile():
            hooks.sessions_changed.append(look)
            with instrument.profile():
                seen.append(gc.isenabled())
        assert [*seen, gc.isenabled()] == [False, {enabled}, {enabled}, {enabled}], seen
        """
    )


def test_enable_disable_read_and_export_while_16_threads_iterate(frequent_switches, tmp_path):
    stop = threading.Event()

    def iterate(_):
        pipe, passes = IterableWrapper(range(50)).with_key(str).map(spanned).batch(5).unbatch(), 0
        while not stop.wait(0.002):
            assert list(pipe) == list(range(50))
            passes += 1
        return passes

    with profile(mode="summary") as outer, ThreadPoolExecutor(16) as pool:
        results = pool.map(iterate, range(16))
        try:
            for _ in range(8):
                handle = instrument.add_observer(identity)
                with profile(max_bytes=200_000) as prof:
                    prof.report()
                    instrument.remove_observer(handle)
                    export.read_parquet(export.to_parquet(prof, tmp_path / "live.parquet")).report()
                table = export.to_arrow(prof)
                assert len(table["span_id"].unique()) == len(table)
        finally:
            stop.set()
        passes = sum(results)
    assert counts(outer)["inner"] == 50 * passes


def test_thousands_of_short_lived_threads():
    pipe, descriptors = IterableWrapper(range(2)).map(spanned), len(os.listdir("/dev/fd"))
    with profile() as prof:
        for _ in range(100):
            threads = [threading.Thread(target=list, args=(pipe,)) for _ in range(20)]
            [thread.start() for thread in threads], [thread.join() for thread in threads]
        assert len(os.listdir("/dev/fd")) < descriptors + 30
    assert counts(prof)["inner"] == 4000
    assert len({row["thread_name"] for row in rows(prof)}) == 2000


def test_an_iterator_handed_between_threads():
    iterator = iter(IterableWrapper(range(40)).map(spanned).prefetch(2).map(identity))
    with profile() as prof, ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        got = [pool.submit(next, iterator).result() for pool in (one, other) * 20]
        iterator.close()
    assert got == list(range(40)) and items(prof)["Mapper(identity)"] == 40


def test_fork_while_other_threads_record(python):
    python("""
        import os, threading, warnings, instrument
        from datapipes import IterableWrapper
        warnings.simplefilter("ignore", DeprecationWarning)
        stop = threading.Event()
        def churn():
            while not stop.wait(0.001):
                with instrument.profile():
                    list(IterableWrapper(range(300)))
        with instrument.profile() as prof:
            threads = [threading.Thread(target=churn) for _ in range(2)]
            [thread.start() for thread in threads]
            for _ in range(40):
                if not (pid := os.fork()):
                    instrument.begin("child").end()
                    os._exit(0)
                assert os.waitpid(pid, 0)[1] == 0
            stop.set()
            [thread.join() for thread in threads]
        assert {row.key: row.count for row in prof.key_averages()}["child"] == 40
    """)


@pytest.mark.parametrize("observed", [False, True])
def test_signals_that_record_and_raise_inside_spans(python, observed):
    python(f"""
        import signal, instrument
        from datapipes import IterableWrapper
        class Alarm(BaseException): pass
        armed, caught, handling = False, 0, False
        def handler(*_):
            global armed, handling
            if handling:  # Python cannot promise `__exit__` to a block that a signal cuts into
                return
            handling = True
            try:
                with instrument.record_function("handler"):
                    if armed:
                        armed = False
                        raise Alarm
            finally:
                handling = False
        signal.signal(signal.SIGALRM, handler)
        if {observed}:
            instrument.add_observer(lambda span: None)
        pipe = IterableWrapper(range(10**9)).map(lambda item: item).batch(3)
        list(IterableWrapper([1]).map(abs))
        with instrument.profile(max_bytes=10**6) as prof:
            next(iter(pipe))
            signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
            while caught < 300:
                try:
                    iterator = iter(pipe)
                    armed = True
                    for batch in iterator:
                        pass
                except Alarm:
                    caught += 1
            signal.setitimer(signal.ITIMER_REAL, 0)
            instrument.begin("after").end()
        last = prof.function_events[-1]
        assert (last.name, last.parent_id) == ("after", None)
    """)


def test_exit_with_open_spans_and_threads_leaves_no_directory(python, tmp_path):
    (tmp_path / "tmp").mkdir()
    result = python(
        """
        import multiprocessing, threading, instrument
        from datapipes import IterableWrapper
        instrument.enable()
        child = multiprocessing.get_context("fork").Process(target=instrument.enable)
        child.start(), child.join()
        instrument.record_function("never left").__enter__()
        instrument.begin("never ended")
        endless = IterableWrapper(range(10**12)).map(abs)
        threading.Thread(target=sum, args=(endless.map(lambda n: n),), daemon=True).start()
        iterator = iter(endless.prefetch(2).parallel_map(abs))
        next(iterator)
        """,
        env={"TMPDIR": str(tmp_path / "tmp")},
    )
    assert result.stderr == "" and not os.listdir(tmp_path / "tmp")


@pytest.mark.parametrize("options", [{"enabled": False}, {}, {"record_shapes": True}])
def test_no_reference_leaks(options):
    item = object()

    def fail(_):
        raise KeyError

    def run():
        source = IterableWrapper([item] * 20, deepcopy=False).with_key(id)
        left, right = source.map(spanned).filter(bool).shuffle(seed=1).fork(2)
        list(left.batch(3).unbatch().zip(right).concat(source.mux(source)))
        instrument.begin("a", item).end()
        with instrument.tags(a=1), pytest.raises(KeyError):
            list(source.map(fail))

    with profile(**options):
        run(), gc.collect()
        references, blocks = sys.getrefcount(item), sys.getallocatedblocks()
        for _ in range(300):
            run()
        gc.collect()
        assert sys.getrefcount(item) == references and sys.getallocatedblocks() < blocks + 250


def test_finalizers_that_open_spans_while_one_is_being_suspended(python):
    python("""
        import gc, instrument
        from datapipes import IterDataPipe
        class Garbage:
            def __init__(self): self.cycle = self
            def __del__(self):
                with instrument.record_function("finalizer"): pass
        class Holding(IterDataPipe):
            def __iter__(self):
                for item in range(3000):
                    with instrument.record_function("held"):
                        Garbage()
                        yield [[] for _ in range(item % 7)]
        gc.set_threshold(3)
        with instrument.profile() as prof:
            list(Holding())
        assert {row.key: row.count for row in prof.key_averages()}["held"] == 3000
    """)
