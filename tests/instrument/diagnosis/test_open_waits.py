"""A well-fed loop that is now in one call."""

import made_up
import pytest

from instrument.reading.totals import OpenWait


def waiting(seconds, is_first=False, is_seen=True):
    prof = made_up.profile(made_up.serial(20, cpu=1))
    stages, (process,) = prof.capture().catalog.stages, prof.capture().processes
    loop = prof.diagnose().root.key
    (culprit,) = [each.key for each in stages if "decode" in each.name]
    ns = round(seconds * 1e9)
    process.waits = (OpenWait(1, loop, loop, culprit if is_seen else None, ns, is_first, True),)
    return prof


def test_a_long_one_starves_the_loop_and_has_no_remedy():
    before, found = waiting(0).diagnose(), (prof := waiting(60)).diagnose()
    assert before.starved is False and found.starved
    assert found.wait_ns - before.wait_ns == pytest.approx(60e9)
    assert found.steady_ns - before.steady_ns == pytest.approx(60e9)
    assert "decode" in found.bottleneck.name and found.remedy is found.bound is None
    assert "has been waiting for 60 s: decode has not returned" in prof.report()


def test_a_brief_one_is_not_pointed_out():
    assert "has been waiting" not in waiting(0.9).report()


def test_a_first_item_is_start_up():
    found = waiting(60, is_first=True).diagnose()
    assert found.once_ns == pytest.approx(60e9) and found.starved is False


def test_with_no_stage_running_it_is_unexplained():
    found = waiting(60, is_seen=False).diagnose()
    assert found.starved and found.causes[0].kind == "unexplained" and found.bottleneck is None
