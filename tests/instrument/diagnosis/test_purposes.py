"""Loops are titled and ordered by what their steps ran."""

from made_up import diagnose, loader, process, report

from instrument.reading.tallies import TRAINS, Tallies, Tally


def run(**seen):
    sites = loader(50, cpu=1, name="a") + loader(1, cpu=30, name="b", dataset="Held")
    tallies = {name: {TRAINS: Tally("", numbers)} for name, numbers in seen.items()}
    return process(sites, tallies=Tallies(tallies))


def titles(**seen):
    return [loop.title for loop in diagnose(run(**seen)).loops]


def test_training_comes_first_however_long_validation_waits():
    seen = {"a": [3, 1], "b": [0, 4]}
    assert titles(**seen) == ["Training: a over Photos", "Validation: b over Held"]
    assert diagnose(run(**seen)).to_dict()["purpose"] == "training"
    assert report(run(**seen)).startswith("Training: a over Photos:\nNOT STARVED")


def test_a_loop_that_was_not_seen_to_run_a_model_has_no_purpose():
    assert titles() == titles(a=[0, 0]) == ["b over Held", "a over Photos"]
    assert titles(a=[2, 0]) == ["Training: a over Photos", "b over Held"]


def test_without_training_there_is_no_validation():
    assert titles(b=[0, 4]) == ["Inference: b over Held", "a over Photos"]
