"""What the diagnosis is given by real runs. test_blame.py has what it makes of the same loops."""

import contextlib
import functools
import multiprocessing
import os
import threading
import time

import pytest
from booking import (
    assert_counted_once,
    assert_sleeps,
    least_ns,
    places_of,
    site_of,
    slow_call_of,
    sums_of,
)
from workloads import compute, identity, nap

import instrument
from datapipes import IterableWrapper, SequenceWrapper
from instrument.base import topology

ON_LINUX = pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="it needs Linux")


def numbers(count=24):
    return IterableWrapper(range(count))


def sleeps(ms):
    return functools.partial(nap, seconds=ms / 1000)


def run(pipe, step_ms=0, **options):
    with instrument.profile(**options) as prof:
        for _ in pipe:
            time.sleep(step_ms / 1000)
    return prof


def lane_of(prof, name):
    """The queue that `name` works behind, its workers, and the items that it makes a step."""
    ((lane, cost),) = places_of(prof.diagnose(), name)
    queue = lane.queue and prof.capture().catalog.sites[lane.queue].name
    return queue, lane.workers, round(cost.items, 6)


@pytest.mark.parametrize("mode", ["trace", "summary"])
def test_a_stage_has_its_sleep_and_its_line_and_the_loop_has_its_own(mode):
    prof = run(numbers().map(identity).map(sleeps(5)).batch(2), 5, mode=mode)
    found, definition = prof.diagnose(), site_of(prof, "Mapper(nap)").definition
    assert_sleeps(found, "Mapper(nap)", 0.005)
    assert lane_of(prof, "Mapper(nap)") == (None, 1, 2)
    assert definition.source.endswith(f"workloads.py:{nap.__code__.co_firstlineno}")
    assert (definition.function, definition.chained) == ("nap", True)
    assert found.steps == 12 and found.judged.accounts.own_ns >= 12 * least_ns(0.005)
    sums = found.root.totals.sums
    waited = sums.first_wait_ns + sums.wait_ns + sums.last_wait_ns
    assert waited == sums.total_ns == sum(stage.self_ns for stage in prof.stages())


def test_the_first_batch_is_apart():
    prof = run(numbers(10).map(lambda item: nap(item, 0 if item else 0.1)).named("read"))
    first, *later = (e for e in prof.function_events if (e.name, e.outcome) == ("read", "ok"))
    assert prof.diagnose().first_batch_ns == first.duration_ns >= least_ns(0.1)
    assert sums_of(prof, "read").wait_ns == sum(each.duration_ns for each in later)


def test_too_little_data_is_no_guess():
    prof = run(numbers(2).map(sleeps(5)))
    found = prof.diagnose()
    assert (found.starved, found.bottleneck, found.bound) == (None, None, None)
    assert "too little data" in prof.report()
    with pytest.raises(ValueError, match="too little data"):
        found.predict(workers=2)


@pytest.mark.parametrize(
    ("ahead", "lane"),
    [
        (lambda pipe, fn: pipe.map(fn).named("behind").prefetch(4), ("Prefetcher", 1, 1)),
        (lambda pipe, fn: pipe.parallel_map(fn, 4).named("behind"), ("behind", 4, 1)),
        (lambda pipe, fn: pipe.parallel_map(fn, 2, "process").named("behind"), ("behind", 2, 1)),
    ],
)
def test_work_behind_a_queue_has_a_lane_of_its_own(ahead, lane):
    prof = run(ahead(numbers(), sleeps(10)).map(sleeps(2)))
    assert (lane_of(prof, "behind"), lane_of(prof, "Mapper(nap)")) == (lane, (None, 1, 1))
    assert_sleeps(prof.diagnose(), "behind", 0.01)
    assert_sleeps(prof.diagnose(), "Mapper(nap)", 0.002)
    assert_counted_once(prof)


def test_costs_are_for_a_step_through_filters_batches_and_forks():
    left, right = numbers(61).map(sleeps(2)).named("early").filter(lambda n: n % 6 == 0).fork(2)
    prof = run(left.map(sleeps(4)).named("late").zip(right).batch(2))
    costs = {row["name"]: row["ms_per_step"] for row in prof.diagnose().to_dict()["stages"]}
    # The five steps after the first have 54 items before the filter, and 9 after it.
    assert (lane_of(prof, "early"), lane_of(prof, "late")) == ((None, 1, 10.8), (None, 1, 1.8))
    assert costs["early"] >= 10.8 * 2 and costs["late"] >= 1.8 * 4
    assert "(above)" in prof.report()


def test_several_pipelines_in_one_loop_and_in_one_profile():
    with instrument.profile() as prof:
        slow, quick = numbers().map(sleeps(4)).named("slow"), numbers().named("quick")
        list(zip(slow, quick, strict=True))
        for _ in numbers(8).named("fed"):
            time.sleep(0.005)
    assert {loop.name for loop in prof.diagnose().loops} == {"slow", "quick", "fed"}
    slow, quick, fed = (sums_of(prof, name) for name in ("slow", "quick", "fed"))
    assert quick.loop_wait_ns == slow.wait_ns >= 23 * least_ns(0.004)
    assert slow.loop_wait_ns == quick.wait_ns
    assert fed.loop_wait_ns == 0 and fed.loop_ns >= 8 * least_ns(0.005)


def test_computing_is_booked_as_that():
    prof = run(numbers(10).map(functools.partial(compute, seconds=0.01)))
    ((_, cost),) = places_of(prof.diagnose(), "Mapper(compute)")
    assert cost.cpu > 0.8 * 10e6


@contextlib.contextmanager
def a_thread_that_computes():
    def spin():
        while not done.is_set():
            pass

    done = threading.Event()
    (thread := threading.Thread(target=spin)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def others_cpu():
    return time.process_time() - time.thread_time()


def compute_while(clock, seconds):
    """Never sleeps, and so has waited for as long as another has had the GIL or the core."""
    until = clock() + seconds
    while clock() < until:
        pass


def test_waiting_for_the_gil_and_sleeping_are_told_apart():
    pipe = numbers(5).map(lambda _: compute_while(others_cpu, 0.04)).named("computes")
    with a_thread_that_computes():
        prof = run(pipe.map(sleeps(100)), sample_lines=False)
    computes = sums_of(prof, "computes")
    # Each time that it wakes to ask for the GIL, it may have to wait for a core too.
    assert computes.gil_ns > 0 and computes.gil_ns + computes.no_core_ns > 0.8 * 4 * 40e6
    assert sums_of(prof, "Mapper(nap)").blocked_ns > 4 * least_ns(0.1) / 2


@contextlib.contextmanager
def a_core_shared_with(programs):
    """Gives a clock of the first one's CPU time."""

    def spin(spent):
        while os.getppid() == parent:
            spent.value = time.process_time()

    parent, allowed, fork = (
        os.getpid(),
        os.sched_getaffinity(0),
        multiprocessing.get_context("fork"),
    )
    spent = [fork.RawValue("d") for _ in range(programs)]
    others = [fork.Process(target=spin, args=(each,)) for each in spent]
    os.sched_setaffinity(0, [min(allowed)])
    try:
        for each in others:
            each.start()
        yield lambda: spent[0].value
    finally:
        os.sched_setaffinity(0, allowed)
        for each in filter(lambda each: each.pid, others):
            each.kill()
            each.join()


@ON_LINUX
def test_too_few_cores_is_not_io():
    def work(item):
        compute_while(rivals_cpu, 0.04)

    with a_core_shared_with(1) as rivals_cpu:
        prof = run(numbers(5).parallel_map(work, 1, "process", start_method="fork").named("pool"))
    sums = site_of(prof, "pool").work.totals.sums
    assert sums.no_core_ns > 0.8 * (sums.items - sums.first_items) * 40e6 > 0


@ON_LINUX
def test_the_gils_holder_keeps_it_while_it_waits_for_a_core():
    def work(item):
        before = others_cpu()
        compute(item, 0.03)
        held.append(others_cpu() - before)

    held = []
    with a_core_shared_with(2), a_thread_that_computes():
        prof = run(numbers(5).map(work).named("work"), sample_lines=False)
    assert sums_of(prof, "work").gil_ns > 1.1e9 * sum(held[1:]) > 0


@ON_LINUX
def test_waiting_for_a_core_does_not_make_io_the_gils_fault():
    def fetch(item):
        for _ in range(30):
            time.sleep(0.008)
        compute(item, 0.006)

    with a_core_shared_with(2):
        prof = run(numbers(12).parallel_map(fetch, 4).named("pool"))
    sums = site_of(prof, "pool").work.totals.sums
    assert sums.blocked_ns > (sums.items - sums.first_items) * 30 * least_ns(0.008) / 2 > 0


def stall(item):
    return nap(item, 0.3 * (item == 13))


@pytest.mark.parametrize("mode", ["trace", "summary"])
def test_a_slow_call_has_its_key_and_step(mode):
    prof = run(numbers().with_key("sample {}".format).map(stall).batch(4), mode=mode)
    slow = slow_call_of(prof, "Mapper(stall)", "sample 13", 0.3)
    assert (slow.item, slow.step) == (13, 3)


def test_a_slow_calls_step_is_found_through_two_queues():
    pipe = numbers().with_key(str).parallel_map(stall, 2, "process").batch(2).prefetch(2).batch(2)
    assert slow_call_of(run(pipe), "ParallelMapper(stall)", "13", 0.3).step == 3


@pytest.mark.parametrize(
    "mix",
    [
        lambda pipe: pipe.shuffle(buffer_size=5),
        lambda pipe: pipe.batch(3).unbatch(),
        lambda pipe: pipe.mux(IterableWrapper([0] * 30)),
        lambda pipe: pipe.filter(lambda item: item < 5).concat(numbers()),
    ],
)
def test_a_key_that_is_not_known_is_null(mix):
    assert slow_call_of(run(mix(numbers().with_key(str)).map(stall)), "Mapper(stall)", None, 0.3)


def test_a_failing_key_function_breaks_nothing():
    with pytest.warns(instrument.ProfilingWarning, match="key function of broken"):
        assert run(numbers().named("broken").with_key(len)).stages()[0].items == 24


def test_each_worker_and_each_rank_has_its_own_times(tmp_path, monkeypatch):
    def medians(site, which):  # a bucket of the histogram is at most a quarter wide
        return {getattr(each, which): 1.25 * t.quantile(0.5) / 1e6 for each, t in site.by_process}

    pool = numbers().parallel_map(lambda n: nap(n, (0.005, 0.02)[topology.worker()]), 2, "process")
    workers = medians(site_of(run(pool.named("pool")), "pool").work, "worker")
    assert workers.keys() == {0, 1} and workers[0] > 5 and workers[1] > 20
    for rank, ms in enumerate([2, 2, 20]):
        monkeypatch.setenv("RANK", str(rank))
        run(numbers(8).map(sleeps(ms)), directory=tmp_path)
    ranks = medians(site_of(instrument.load(tmp_path), "Mapper(nap)"), "rank")
    assert ranks.keys() == {0, 1, 2} and ranks[2] > 20


def test_bad_predictions_name_the_argument():
    found = run(numbers().map(nap)).diagnose()
    for options in ({"faster": {"nope": 2}}, {"faster": {"Mapper(nap)": 0}}, {"workers": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            found.predict(**options)


def test_a_shuffle_moves_work_into_the_first_batch():
    sums = sums_of(run(numbers(60).map(nap).shuffle().batch(6)), "Mapper(nap)")
    assert sums.first_items == 60 and sums.first_ns >= 60 * least_ns(0.002)


@pytest.mark.parametrize(
    ("pipe", "function", "flattens"),
    [
        (numbers().flatmap(lambda item: [item]), "<lambda>", True),
        (numbers().zip(numbers()).map(nap, input_col=0), "fn", False),
        (SequenceWrapper(range(24)).map(nap), None, False),
    ],
)
def test_a_pipe_says_what_advice_may_assume(pipe, function, flattens):
    definition = run(pipe).diagnose().root.definition
    assert (definition.function and definition.function.split()[0]) == function
    assert (definition.flattens, definition.is_pipe) == (flattens, True)


def test_a_user_span_inside_a_stage_stays_in_its_time_and_its_slow_calls():
    def read(item):
        with instrument.record_function("decode"):
            return nap(stall(item), 0.005)

    prof = run(numbers().with_key(str).map(read).named("read"))
    assert slow_call_of(prof, "read", "13", 0.3).step == 13
    assert_sleeps(prof.diagnose(), "read", 0.005 + 0.3 / 23)
