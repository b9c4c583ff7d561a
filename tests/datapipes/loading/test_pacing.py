"""The choice of workers, on a model of a machine."""

import math

import pytest

from datapipes.loading.pacing import Pace, Stretch
from datapipes.pools.sizing import KindChooser, Room, Window
from instrument.base.sizes import Why

ROOM = Room(4, 100)


def run(cpu, blocked, step, taking=0.1, slowed=1, batches=math.inf, room=ROOM):
    """In ms. Workers slow the step down by `slowed`. Returns the size in each stretch."""
    pace, sizes, load = Pace(needs_workers=False), [], cpu + blocked
    for _ in range(200):
        sizes.append(workers := pace.workers)
        own = step * slowed + taking
        period = max(own, load / workers, cpu / room.cores) if workers else step + load
        times = (period - own + taking, period - own) if workers else (load, 0)
        own_cpu = own * room.cores * (slowed > 1)
        pace.add(Stretch(period / 100, 10, *(ms / 100 for ms in (*times, load, cpu, own_cpu))))
        pace.update(batches, room)
    return pace, sizes


@pytest.mark.parametrize(
    ("model", "fewest", "most"),
    [
        ({"cpu": 0.05, "blocked": 0, "step": 1}, 0, 0),
        ({"cpu": 2, "blocked": 0, "step": 1, "batches": 10}, 0, 0),
        ({"cpu": 2, "blocked": 0, "step": 1, "taking": 3}, 0, 0),
        ({"cpu": 2, "blocked": 0, "step": 10, "slowed": 1.5}, 0, 0),
        ({"cpu": 40, "blocked": 0, "step": 1}, 4, 4),
        ({"cpu": 5, "blocked": 0, "step": 50}, 1, 1),
        ({"cpu": 1, "blocked": 99, "step": 5}, 20, 32),
        ({"cpu": 1, "blocked": 99, "step": 5, "room": Room(4, 3)}, 3, 3),
    ],
)
def test_it_settles_where_steps_are_fastest(model, fewest, most):
    _, sizes = run(**model)
    assert sum(fewest <= each <= most for each in sizes[20:]) >= 0.95 * len(sizes[20:])


def test_a_trial_that_failed_comes_ever_more_rarely():
    pace, sizes = run(cpu=2, blocked=0, step=1, taking=3)
    assert 1 < sum(map(bool, sizes)) < 5 and pace.why is Why.IN_PROCESS


@pytest.mark.parametrize(("items", "stays"), [(30, True), (10, False)])
def test_a_pool_keeps_processes_only_if_they_are_faster(items, stays):
    chooser, threads = KindChooser(True, False), Window(1, 10, 0.9, 1, 1)
    assert not chooser.moves(threads, Why.WAITING, ROOM) and chooser.moves(threads, Why.GIL, ROOM)
    assert chooser.moves(threads._replace(items=items), Why.CORES, ROOM) != stays
    assert chooser.has_processes == stays and not chooser.moves(threads, Why.GIL, ROOM)
