"""The CPU clock is read only now and then for a stage that computes, yet no sleep is missed."""

import time

import pytest
from booking import least_ns, site_of
from workloads import by_name, compute, rows

from datapipes import IterableWrapper
from instrument import profile

BRIEF_S = 0.0004


def brief(item):
    return compute(item, BRIEF_S)


def asleep(stage):
    return stage.self_ns - stage.cpu_ns


class Sleeper:
    """Computes, but sleeps for the items that `when` picks, and keeps the time asleep."""

    def __init__(self, when, seconds):
        self.when, self.seconds, self.slept_ns = when, seconds, 0

    def __call__(self, item):
        if not self.when(item):
            return brief(item)
        start = time.perf_counter_ns() - time.thread_time_ns()
        time.sleep(self.seconds)
        self.slept_ns += time.perf_counter_ns() - time.thread_time_ns() - start
        return item


def run(sleeper):
    with profile() as prof:
        list(IterableWrapper(range(600)).map(sleeper).named("sleeper").map(brief))
    return prof


def test_most_spans_of_a_computing_stage_go_unmeasured():
    prof = run(Sleeper(lambda item: False, 0))
    spans = rows(prof, name="sleeper", outcome="ok")
    measured = [row["cpu_ns"] is not None for row in spans]
    # A call that lost the CPU is measured, and so may be the eight after it.
    held_up = sum(row["self_ns"] > 1.5e9 * BRIEF_S for row in spans)
    assert all(measured[:8]) and 10 < sum(measured) < 400 + 9 * held_up
    coverage = sum(row["self_ns"] for row in spans if row["cpu_ns"] is not None)
    stage = by_name(prof)["sleeper"]
    assert stage.cpu_coverage == pytest.approx(coverage / stage.self_ns, abs=0.05)


def test_a_rare_sleep_is_charged_to_its_own_span():
    prof = run(Sleeper(lambda item: item % 50 == 49, 0.003))
    naps = [row for row in rows(prof, name="sleeper", outcome="ok") if row["item"] % 50 == 49]
    assert len(naps) == 12 and all(row["cpu_ns"] < row["self_ns"] / 2 for row in naps)


def test_a_stage_that_turns_to_sleeping_for_its_usual_time_is_found_out():
    sleeper = Sleeper(lambda item: item >= 300, BRIEF_S - 0.0001)
    assert asleep(by_name(run(sleeper))["sleeper"]) > 0.8 * sleeper.slept_ns


@pytest.mark.parametrize("computes", [[0.05], [0.002] * 60], ids=["sets up", "changes its ways"])
def test_a_sleep_does_not_hide_in_the_loops_own_time(computes):
    def read(item):
        return compute(item, computes[item]) if item < len(computes) else time.sleep(0.002)

    with profile() as prof:
        for item in IterableWrapper(range(300)).map(read).named("read"):
            compute(item, 0.003)
    slept = (300 - len(computes)) * least_ns(0.002)
    assert site_of(prof, "read").totals.sums.blocked_ns > 0.6 * slept


def test_a_stage_that_sleeps_once_a_batch_is_found_among_many_that_compute():
    def send(batch):
        return time.sleep(0.001) if batch[0] else compute(batch, 0.1)

    with profile() as prof:
        list(IterableWrapper(range(1200)).map(brief).batch(20).map(send).named("send"))
    assert asleep(by_name(prof)["send"]) > 45e6
