"""The work of each view grows in step with the number of loops."""

import sys

import made_up
import pytest
from click.testing import CliRunner

import export
from export.cli import top
from instrument.reading.tallies import TRAINS, Tallies, Tally


def loops(count):
    """Two epochs of each, in turn. Every other one is starved, and none trains."""

    def sites(number):
        return made_up.serial(5, cpu=20 if number % 2 else 0.1, steps=10, label=f"load{number}")

    every = [[each for number in range(count) for each in sites(number)] for _ in range(2)]
    run = made_up.over_time(*([each] for each in every))
    moments = run.history.moments
    run.history.moments[:] = [m._replace(begins=each.key) for m in moments for each in every[0]]
    for columns in run.history.columns.values():
        for name, values in columns.items():
            columns[name] = [value for value in values for _ in range(count)]
    run.tallies = Tallies({each.key: {TRAINS: Tally("", [0, 9])} for each in every[0]})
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
        return calls_made(lambda: CliRunner().invoke(top.command, [path], catch_exceptions=False))

    work(2)  # imports
    assert work(24) < 4.6 * work(6)
