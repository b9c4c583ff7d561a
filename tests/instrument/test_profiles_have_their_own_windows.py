import gc
import itertools
import os
import pickle
import stat
import sys
import threading
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from run_files import journal_files
from workloads import by_name, compute, counts, event, identity, items, names, nap, rows

import instrument
from datapipes import IterableWrapper, IterDataPipe
from instrument import profile, record_function


def span(name="a"):
    with record_function(name):
        pass


def test_an_inner_profile_sees_its_window_and_the_outer_both():
    with profile() as outer, record_function("around"):
        span("before")
        with profile() as inner:
            span("inside")
        span("after")
    assert names(inner) == ["inside"] and names(outer) == ["around", "before", "inside", "after"]
    ours, theirs = event(inner, "inside"), event(outer, "inside")
    assert (ours.id, ours.start_ns, ours.cpu_time) == (theirs.id, theirs.start_ns, theirs.cpu_time)
    assert ours.parent_id is None and theirs.cpu_parent.name == "around"


@pytest.mark.parametrize("order", list(itertools.permutations(range(5)))[::23])
def test_five_profiles_stop_in_any_order_each_with_its_options(order, tmp_path):
    options = [{}, {"mode": "summary"}, {"record_shapes": True}, {"directory": tmp_path}, {}]
    profiles, expected, ticks = [], [[] for _ in options], map(str, itertools.count())

    def tick(open_now):
        instrument.begin(name := next(ticks), 1).end()
        for number in open_now:
            expected[number].append(name)

    for number, each in enumerate(options):
        profiles.append(profile(**each).enable())
        tick(range(number + 1))
    for position, number in enumerate(order):
        profiles[number].disable()
        tick(order[position + 1 :])
    assert [sorted(counts(each)) for each in profiles] == [sorted(each) for each in expected]
    assert names(instrument.load(tmp_path)) == expected[3] and not profiles[1].function_events
    assert all(e.input_shapes == [[]] for e in profiles[2].function_events)
    assert all(e.input_shapes == [] for e in profiles[0].function_events)


def test_directories_on_two_file_systems_each_stand_alone(tmp_path, monkeypatch):
    def refuse(source, target, link=os.link, **options):
        if not source.startswith("/proc/self/fd/"):  # a new file that gets its name
            raise OSError(18, "Invalid cross-device link")
        link(source, target, **options)

    monkeypatch.setattr(os, "link", refuse)
    with profile(directory=tmp_path / "a"), profile(directory=tmp_path / "b"):
        list(IterableWrapper(range(9000)))
    (tmp_path / "a").rename(tmp_path / "moved")
    assert len(instrument.load(tmp_path / "b").function_events) == 9001


def test_sections_add_up_in_the_same_files():
    prof = profile()
    for _ in range(50):
        prof.enable()
        span()
        prof.disable(), prof.disable()
        span("between")
    assert counts(prof) == {"a": 50} and len(prof.function_events) == 50
    assert len(journal_files(prof.directory)) == 2


def test_enable_and_disable_pair_up():
    first, second = instrument.enable(), instrument.enable(mode="summary")
    assert (instrument.disable(), instrument.disable()) == (second, first)
    assert instrument.disable() is None


def test_entering_twice_and_bad_options():
    with profile() as prof, pytest.raises(RuntimeError, match="already"):
        prof.enable()
    for name, value in (("mode", "all"), ("threads", 1), ("max_bytes", 0), ("colour", True)):
        with pytest.raises((TypeError, ValueError), match=name):
            profile(**{name: value})


def test_a_disabled_profile_does_nothing():
    with profile(enabled=False) as prof:
        assert not instrument.is_enabled()
        span()
    assert prof.function_events == [] and prof.stages() == [] and prof.directory is None
    assert "too little data" in prof.report()


def test_every_thread_is_recorded_unless_told_otherwise():
    barrier = threading.Barrier(3)

    def handle(_):
        with record_function("request"):
            barrier.wait()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(handle, range(3)))  # the threads are older than the profile
        with profile() as everyone, profile(threads="current") as only_me:
            list(pool.map(handle, range(6)))
            span()
    per_thread = everyone.process_global_function_events
    assert [[e.name for e in each] for each in per_thread] == [["request"] * 2] * 3 + [["a"]]
    assert names(only_me) == ["a"]


def test_totals_are_exact_at_once_and_while_running():
    with profile(mode="summary") as prof:
        for count, _ in enumerate(IterableWrapper(range(5)), 1):
            assert items(prof) == {"IterableWrapper": count}
    assert prof.dropped == 0 and not prof.function_events


def test_a_sleep_is_not_cpu_time():
    began = time.thread_time_ns()
    with profile(sample_lines=False) as prof:  # `max_ns` leaves out the cost of tracing a call
        list(IterableWrapper(range(20)).map(nap).map(compute))
    in_all = time.thread_time_ns() - began
    sleeper, worker = by_name(prof)["Mapper(nap)"], by_name(prof)["Mapper(compute)"]
    assert sleeper.cpu_ns < 0.3 * sleeper.self_ns and sleeper.cpu_coverage > 0.9
    assert 38e6 < worker.cpu_ns < in_all
    assert 1.7e6 < sleeper.p50_ns <= sleeper.p99_ns <= sleeper.max_ns
    assert sleeper.max_ns == max(row["self_ns"] for row in rows(prof, name="Mapper(nap)"))
    assert all(r["cpu_ns"] < r["self_ns"] for r in rows(prof, name="Mapper(nap)", outcome="ok"))


@pytest.mark.parametrize("clock", ["counter", "monotonic"])
def test_times_are_unix_nanoseconds_on_either_clock(python, clock):
    python(
        f"""
        import time, instrument, _native.system.clock
        assert {clock!r} == "counter" or _native.system.clock.source() == "monotonic"
        stamps = []
        with instrument.profile() as prof:
            for pause in (0, 0.3, 0.01):
                with instrument.record_function("a"):
                    time.sleep(0.001), stamps.append(time.time_ns()), time.sleep(0.001)
                time.sleep(pause)
        for span, stamp in zip(prof.function_events, stamps, strict=True):
            assert span.start_ns < stamp < span.start_ns + span.duration_ns
        """,
        env={"PIPESPAN_CLOCK": clock},
    )


def test_the_temporary_directory_is_private_and_goes_with_the_profile():
    with profile() as prof:
        span()
    directory, events = prof.directory, prof.function_events
    assert stat.S_IMODE(os.stat(directory).st_mode) == 0o700
    del prof, events
    gc.collect()
    assert not os.path.exists(directory)


def test_results_pickle():
    with profile() as prof:
        list(IterableWrapper(range(9)).map(nap))
    clone, averages, events = pickle.loads(
        pickle.dumps((prof, prof.key_averages(), prof.function_events))
    )
    assert clone.report() == prof.report() and rows(clone) == rows(prof)
    assert averages.table() == prof.key_averages().table()
    assert events[1].cpu_parent.name == "Mapper(nap)"


def test_the_table_sorts_and_limits():
    with profile() as prof:
        span("quick"), span("quick")
        with record_function("slow"):
            time.sleep(0.1)
    averages = prof.key_averages()
    longest = max(averages, key=lambda row: row.cpu_time_total)
    assert averages.table("cpu_time_total", 1).splitlines()[1].startswith(longest.key)
    assert "slow" not in averages.table(sort_by="count", row_limit=1)
    assert prof.total_average().count == 3 and prof.self_cpu_time_total >= 100_000
    assert "slow" in averages.table(sort_by="self_cuda_time_total") and str(prof) == prof.report()
    with pytest.raises(ValueError, match="sort_by"):
        averages.table("colour")


def test_a_schedule_records_windows():
    windows = []
    plan = instrument.schedule(skip_first=1, wait=1, warmup=1, active=2, repeat=2)
    with profile(schedule=plan, on_trace_ready=lambda p: windows.append(names(p))) as prof:
        for step in range(12):
            span(str(step))
            prof.step()
    assert windows == [["3", "4"], ["7", "8"]] and names(prof) == ["7", "8"]


def test_shapes():
    class Shaped:
        shape = (3, 4, 5)

    u = Shaped()
    alive = weakref.ref(u)
    with profile(record_shapes=True) as prof:
        with record_function("a", "1, 2, 3"), record_function("none"):
            pending = instrument.begin("b", 1, False, 2.5, [u, u], "hello", u)
        del u
        assert alive() is None
        pending.end()
        values = [np.zeros((2, 3)), np.zeros((2, 3)), (pa.array([1]), pa.table({"a": [1, 2]}))]
        list(IterableWrapper(values))
    assert [e.input_shapes for e in prof.function_events] == [
        *([[]], [], [[], [], [], [], [], [3, 4, 5]]),
        *([[2, 3]], [[2, 3]], [[1], [2, 1]], []),
    ]
    grouped = prof.key_averages(group_by_input_shape=True)
    assert [(row.input_shapes, row.count) for row in grouped if row.scope == "datapipe"] == [
        ([[2, 3]], 2),
        ([[1], [2, 1]], 1),
    ]
    assert "[[2, 3]]" in grouped.table()


def test_stacks():
    def one():
        span()

    def other():
        span(), span()

    with profile(with_stack=True) as prof:
        one(), other()
    assert [frame.split(": ")[-1] for frame in prof.function_events[0].stack[:2]] == ["span", "one"]
    assert [row.count for row in prof.key_averages(group_by_stack_n=1)] == [3]
    assert [row.count for row in prof.key_averages(group_by_stack_n=2)] == [1, 2]


def test_memory():
    with profile(profile_memory=True) as prof:
        kept = list(IterableWrapper([10**6] * 3).map(np.ones).named("ones").map(identity))
        with record_function("free"):
            kept.clear()
    assert by_name(prof)["ones"].self_memory_bytes == pytest.approx(24e6, rel=0.01)
    assert abs(by_name(prof)["Mapper(identity)"].self_memory_bytes) < 1e5
    assert event(prof, "free").cpu_memory_usage == pytest.approx(-24e6, rel=0.01)
    assert not tracemalloc.is_tracing()


def decode(item):
    doubled = item * 2
    return doubled


def hits(prof, text):
    lines = [line.split() for line in prof.dump_string().splitlines() if line.endswith(text)]
    return sum(int(words[1]) for words in lines if words[1].isdigit())


def test_lines():
    class Source(IterDataPipe):
        def __iter__(self):
            for number in range(3):
                squared = number * number
                yield squared

    @record_function("decorated")
    def decorated():
        return "decorated result"

    pipe, outer = Source().map(decode), profile(with_lines=True)
    with outer:
        assert outer.dump_string() == ""
        list(pipe), decorated()
    assert hits(outer, "number * number") == hits(outer, "item * 2") == 3
    assert hits(outer, 'return "..."') == 1
    before = outer.dump_string()
    list(pipe)
    assert outer.dump_string() == before
    with outer, profile(with_lines=True) as inner:
        list(Source().parallel_map(decode, 2))
    assert (hits(outer, "item * 2"), hits(inner, "item * 2")) == (6, 3)


def test_lines_without_line_profiler_name_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "line_profiler", None)
    with pytest.raises(ImportError, match=r"pipespan\[line_profiler\]"):
        instrument.enable(with_lines=True)
