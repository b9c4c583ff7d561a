"""Margins are wide, so that a busy machine gives the same answers."""

import functools
import os
import time

import pytest
from workloads import compute, identity, nap

import instrument
from datapipes import IterableWrapper, SequenceWrapper
from instrument.base import topology


def numbers(count=24):
    return IterableWrapper(range(count))


def sleeps(ms):
    return functools.partial(nap, seconds=ms / 1000)


def run(pipe, step_ms=0, **options):
    with instrument.profile(**options) as prof:
        for _ in pipe:
            time.sleep(step_ms / 1000)
    return prof


def verdict(prof):
    found = prof.diagnose()
    return found.starved, found.bottleneck and found.bottleneck.name, found.bound


@pytest.mark.parametrize("mode", ["trace", "summary"])
def test_a_blocked_stage_with_its_line_and_remedy(mode):
    prof = run(numbers().map(identity).map(sleeps(40)).batch(2), 20, mode=mode)
    found = prof.diagnose()
    assert verdict(prof) == (True, "Mapper(nap)", "blocked")
    # Whatever the wait came to, the predictions follow from it.
    halved = 1 / (1 - found.wait_fraction / 2)
    assert found.predict(faster={"Mapper(nap)": 2}) == pytest.approx(halved, rel=0.1)
    assert found.predict(faster={"Mapper(identity)": 100}) < 1.05
    assert 1.1 < found.predict(workers=2) <= found.predict(workers=8)
    assert found.remedy.action == "threads"
    for text in ("STARVED", f"(workloads.py:{nap.__code__.co_firstlineno})", ".parallel_map(nap"):
        assert text in prof.report()


def test_a_well_fed_loop_blames_nobody():
    prof = run(numbers(10).map(sleeps(5)).prefetch(4), 150)
    assert verdict(prof) == (False, None, None)
    assert "NOT STARVED" in prof.report() and "bottleneck" not in prof.report()


def test_the_first_batch_is_apart():
    prof = run(numbers(10).map(lambda item: nap(item, 0 if item else 0.5)), 100)
    assert prof.diagnose().starved is False and prof.diagnose().first_batch_ns >= 5e8
    assert "waiting for first batches" in prof.report()


def test_too_little_data_is_no_guess():
    prof = run(numbers(2).map(sleeps(5)))
    assert verdict(prof) == (None, None, None) and "too little data" in prof.report()
    with pytest.raises(ValueError, match="too little data"):
        prof.diagnose().predict(workers=2)


def test_only_work_that_delays_the_loop_is_blamed():
    def pipeline(behind_ms):
        return numbers(14).map(sleeps(behind_ms)).named("behind").prefetch(4).map(sleeps(15))

    assert verdict(run(pipeline(20), 20))[1] == "Mapper(nap)"
    assert verdict(run(pipeline(50), 2))[1] == "behind"


def test_a_pool_is_judged_by_its_capacity():
    def pipeline(workers):
        return numbers(30).parallel_map(sleeps(40), workers).map(sleeps(12))

    assert verdict(run(pipeline(8)))[1] == "Mapper(nap)"
    prof = run(pipeline(1))
    assert verdict(prof)[1] == "ParallelMapper(nap)"
    assert prof.diagnose().remedy.next_bottleneck == "Mapper(nap)"


def test_costs_are_for_a_step_through_filters_batches_and_forks():
    left, right = numbers(120).map(sleeps(4)).named("early").filter(lambda n: n % 6 == 0).fork(2)
    prof = run(left.map(sleeps(8)).named("late").zip(right).batch(2))
    costs = {row["name"]: row["ms_per_step"] for row in prof.diagnose().to_dict()["stages"]}
    assert verdict(prof)[1] == "early" and costs["early"] >= 48 and costs["late"] >= 16
    assert "(above)" in prof.report()


def test_several_pipelines_in_one_loop_and_in_one_profile():
    with instrument.profile() as prof:
        for _ in zip(numbers().map(sleeps(8)).named("slow"), numbers().map(sleeps(2)), strict=True):
            pass
        for _ in numbers(8).named("fed"):
            time.sleep(0.02)
    assert verdict(prof)[1] == "slow" and prof.diagnose().wait_fraction > 0.9
    assert {loop.name: loop.starved for loop in prof.diagnose().loops}["fed"] is False


def test_computing_and_waiting_for_the_gil_are_told_apart():
    heavy = functools.partial(compute, seconds=0.02)
    assert verdict(run(numbers(10).map(heavy)))[2] == "cpu"
    assert verdict(run(numbers(48).parallel_map(heavy, 4)))[2] == "gil"
    assert verdict(run(numbers(32).parallel_map(sleeps(30), 4)))[2] == "blocked"


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="it needs Linux")
@pytest.mark.parametrize(("work", "bounds"), [("compute", ("gil", "cpu")), ("fetch", ("blocked",))])
def test_the_gil_is_told_from_io_on_a_busy_host(python, work, bounds):
    source = f"""
        import os, subprocess, sys, time
        import instrument
        from datapipes import IterableWrapper

        def compute(item, seconds=0.02):
            until = time.thread_time() + seconds
            while time.thread_time() < until:
                sum(range(2000))

        def fetch(item):
            for _ in range(30):
                time.sleep(0.008)
            compute(item, 0.006)

        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        hog = "import os\\nwhile os.getppid() == %d: pass" % os.getpid()
        for _ in range(2):
            subprocess.Popen([sys.executable, "-c", hog])
        with instrument.profile() as prof:
            list(IterableWrapper(range(24)).parallel_map({work}, 4))
        print(prof.diagnose().bound)
    """
    assert python(source).stdout.strip() in bounds


def test_too_few_cores_is_not_io():
    workers = 4 * os.cpu_count()
    heavy = functools.partial(compute, seconds=0.01)
    prof = run(numbers(8 * workers).parallel_map(heavy, workers, "process"))
    assert verdict(prof)[2] == "cpu" and "waiting for a free core" in prof.report()
    assert prof.diagnose().predict(workers=2 * workers) < 1.1


def stall(item):
    return nap(item, 0.4 if item == 13 else 0.001)


@pytest.mark.parametrize("mode", ["trace", "summary"])
def test_a_straggler_has_its_key_and_step(mode):
    prof = run(numbers().with_key("sample {}".format).map(stall).batch(4), mode=mode)
    worst = prof.diagnose().stragglers[0]
    assert (worst.stage, worst.key, worst.step) == ("Mapper(stall)", "sample 13", 3)
    assert worst.duration_ns >= 3e8 and "sample 13 took" in prof.report()


def test_a_stragglers_step_is_found_through_two_queues():
    pipe = numbers().with_key(str).parallel_map(stall, 2, "process").batch(2).prefetch(2).batch(2)
    worst = run(pipe).diagnose().stragglers[0]
    assert (worst.stage, worst.key, worst.step) == ("ParallelMapper(stall)", "13", 3)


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
    worst = run(mix(numbers().with_key(str)).map(stall)).diagnose().stragglers[0]
    assert (worst.stage, worst.key) == ("Mapper(stall)", None)


def test_a_failing_key_function_breaks_nothing():
    with pytest.warns(instrument.ProfilingWarning, match="key function of broken"):
        assert run(numbers().named("broken").with_key(len)).stages()[0].items == 24


def test_slow_workers_and_ranks_are_named(tmp_path, monkeypatch):

    prof = run(
        numbers(40).parallel_map(lambda n: nap(n, (0.005, 0.04)[topology.worker()]), 2, "process")
    )
    assert [slow.worker for slow in prof.diagnose().slow_workers] == [1]
    for rank, ms in enumerate([5, 5, 40]):
        monkeypatch.setenv("RANK", str(rank))
        run(numbers(8).map(sleeps(ms)), directory=tmp_path)
    assert "Slow: rank 2 takes" in instrument.load(tmp_path).report()


def test_bad_predictions_name_the_argument():
    found = run(numbers().map(nap)).diagnose()
    for options in ({"faster": {"nope": 2}}, {"faster": {"Mapper(nap)": 0}}, {"workers": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            found.predict(**options)


def test_a_pipeline_that_only_shares_a_starved_loop_is_not_blamed():
    with instrument.profile() as prof:
        list(zip(numbers().map(sleeps(8)), numbers().map(identity), strict=True))
    assert [loop.starved for loop in prof.diagnose().loops] == [True, False]


def test_work_that_a_shuffle_moves_into_the_first_batch_is_named():
    report = run(numbers(60).map(sleeps(8)).shuffle().batch(6), 5).report()
    assert "for Mapper(nap) to make the 60 items" in report and "gain little" not in report


def test_one_straggler_makes_no_slow_worker_and_limits_what_workers_gain():
    def longer(item):
        return nap(item, 2 if item == 13 else 0.03)

    found = run(numbers().parallel_map(longer, 2, "process")).diagnose()
    assert found.slow_workers == [] and found.predict(workers=16) < 1.5


@pytest.mark.parametrize(
    ("pipe", "advice"),
    [
        (numbers().flatmap(lambda item: [nap(item, 0.01)]), ").flatmap()"),
        (numbers().zip(numbers()).map(sleeps(10), input_col=0), "parallel_map(fn,"),
        (SequenceWrapper(range(24)).map(sleeps(10)), "DataLoader workers"),
    ],
)
def test_advice_fits_the_kind_of_pipe(pipe, advice):
    assert advice in run(pipe, 3).diagnose().remedy.text


def test_a_user_span_inside_a_stage_keeps_the_straggler_and_the_prediction():
    def read(item):
        with instrument.record_function("decode"):
            return nap(item, 0.4 if item == 13 else 0.01)

    found = run(numbers().with_key(str).map(read).named("read"), 10).diagnose()
    halved = 1 / (1 - found.wait_fraction / 2)
    worst = found.stragglers[0]
    assert (worst.stage, worst.key, worst.stalled) == ("read", "13", True)
    assert worst.duration_ns >= 3e8
    assert found.predict(faster={"read": 2}) == pytest.approx(halved, rel=0.1)


def test_a_straggler_that_a_buffer_hides_stalled_nothing():
    prof = run(numbers().with_key(str).map(stall).prefetch(14), 70)
    worst = prof.diagnose().stragglers[0]
    assert (worst.key, worst.stalled) == ("13", False) and "stalled" not in prof.report()
