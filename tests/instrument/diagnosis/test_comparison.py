"""What counts as a change between two made-up runs. cli/test_gates.py has the command."""

import pytest
from made_up import MS, diagnose, loader, serial, work

from instrument.diagnosis.comparison import Pair, Row
from instrument.diagnosis.samples import samples_a_step


def loop(size, dataset="Photos", stated=0):
    """Its dataset makes `size` items a step, and its loader says that a batch has `stated`."""
    sites = loader(10, cpu=10, dataset=dataset, batch_size=stated)
    sites[1] = work(dataset, cpu=10, each=size)
    return diagnose(sites).loops[0]


@pytest.mark.parametrize(("run_ms", "said"), [(9, "negligible"), (11, "slower")])
def test_a_stage_must_cost_the_run_some_milliseconds_more(run_ms, said):
    assert Row("decode", 1, 2, run_ms * MS, is_heavy=True).judged(20) == said


@pytest.mark.parametrize(("size", "is_resized"), [(104, False), (106, True), (94, True)])
def test_a_short_last_batch_is_no_other_batch_size(size, is_resized):
    assert Pair(loop(100), loop(size)).is_resized == is_resized


@pytest.mark.parametrize(("wait", "said"), [(4, "negligible"), (6, "slower")])
def test_a_wait_must_be_a_part_of_the_loop_that_matters(wait, said):
    old, new = (diagnose(serial(100 - ms, cpu=ms)).loops[0] for ms in (1, wait))
    assert Pair(old, new).wait("wait", new.steady_ns).judged(20) == said


@pytest.mark.parametrize(
    ("one", "other", "samples"),
    [
        ({"size": 1}, {"size": 8}, (1, 8)),
        ({"size": 4}, {"size": 8, "dataset": "Texts"}, (4, 8)),
        ({"size": 1, "stated": 16}, {"size": 1, "stated": 8}, (16, 8)),
        ({"size": 1, "stated": 16}, {"size": 6, "stated": 16}, (16, 6)),
        ({"size": 6, "stated": 16}, {"size": 4, "stated": 16}, (6, 4)),
    ],
)
def test_samples_are_counted_where_a_step_takes_several(one, other, samples):
    assert samples_a_step(loop(**one), loop(**other)) == pytest.approx(samples)
