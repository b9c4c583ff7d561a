"""The work of each view grows in step with the number of loops."""

import sys

import made_up
import pytest
from click.testing import CliRunner

import export
from export.cli.main import pipespan
from instrument.reading.tallies import TRAINS, Tallies, Tally


def loops(count):
    """Two epochs of each, in turn. Every other one is starved, and none trains."""

    def sites(number):
        return made_up.serial(5, cpu=20 if number % 2 else 0.1, steps=10, label=f"load{number}")

    run = made_up.over_time(*([sites(number)] for _ in range(2) for number in range(count)))
    for at, site in enumerate(run.sites):  # it has a value only for each of its own epochs
        for name, (_, half) in run.history.columns[site.key].items():
            whole = getattr(site.totals.sums, name)
            column = [0] * (at + 1) + [half] * count + [whole] * (count - at - 1)
            run.history.columns[site.key][name] = column
    run.tallies = Tallies({site.key: {TRAINS: Tally("", [0, 9])} for site in run.sites})
    return made_up.profile(run)


def calls_made(action):
    count = 0

    def counting(frame, event, argument):
        nonlocal count
        count += event == "call"

    sys.setprofile(counting)
    try:
        action()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("view", ["to_dict", "top"])
def test_four_times_the_loops_take_four_times_the_work(view, tmp_path):
    def work(count):
        prof = loops(count)
        assert [len(loop.passes) for loop in prof.diagnose().loops] == [2] * count
        if view == "to_dict":
            return calls_made(lambda: prof.diagnose().to_dict())
        path = str(export.to_parquet(prof, tmp_path / "run.parquet"))
        return calls_made(
            lambda: CliRunner().invoke(pipespan, ["top", path], catch_exceptions=False)
        )

    work(2)  # imports
    assert work(24) < 4.4 * work(6)
