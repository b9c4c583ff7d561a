"""Batches that were thrown away are a finding, and no part of the verdict."""

import dataclasses

import pytest
from made_up import diagnose, kinds, loader, over_time, report

from instrument.reading.tallies import KEPT, Kept, Tallies, Tally


def window(own, steps, cpu=8):
    return loader(own, cpu, workers=1, steps=steps)


def skips(count=20):
    return [window(0.02, 20) for _ in range(count)]


def trains(count=10, cpu=8):
    return [window(30, 6, cpu) for _ in range(count)]


def test_a_resume_by_skipping_is_not_starved():
    process = over_time(skips() + trains())
    found = diagnose(process)
    assert (kinds(found), found.findings[0].step) == (["skipped_batches"], 401)
    assert (found.starved, found.bottleneck, found.remedy) == (False, None, None)
    assert "The first 401 batches" in report(process) and "Photos " in report(process)
    assert [each.starved for each in found.passes] == [False]


def test_the_steps_after_it_get_their_own_verdict():
    found = diagnose(over_time(skips() + trains(cpu=60)))
    assert "skipped_batches" in kinds(found) and found.bottleneck.name == "Photos"
    assert found.wait_fraction == pytest.approx(0.5, abs=0.04)


def test_a_pause_within_the_skip_and_each_rank():
    paused = [*skips(10), window(0.6, 20), *skips(9), *trains()]
    found = diagnose(over_time(paused, rank=0), over_time(skips() + trains(), rank=1))
    assert [each.step for each in found.findings] == [401]
    assert [each.starved for each in found.ranks.values()] == [False, False]


@pytest.mark.parametrize(
    "passes",
    [
        lambda: [skips(30)],  # a benchmark of the loader
        lambda: [skips(), trains()],  # a pass that counts, and then an epoch
        lambda: [[window(2, 20) for _ in range(20)] + trains()],  # a light warm-up
        lambda: [[each for _ in range(4) for each in skips(5) + trains(2)]],  # a step gathers many
        lambda: [trains() + skips() + trains()],
    ],
)
def test_loops_that_throw_nothing_away_at_their_start(passes):
    found = diagnose(over_time(*passes()))
    assert "skipped_batches" not in kinds(found) and found.starved


def test_a_replay_buffer_that_fills_first():
    kept = Tallies({"DataLoader": {KEPT: Tally("", list(Kept(first_is_kept=True)))}})
    process = dataclasses.replace(over_time(skips() + trains()), tallies=kept)
    assert "skipped_batches" not in kinds(diagnose(process))
