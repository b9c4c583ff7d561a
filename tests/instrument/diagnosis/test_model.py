"""The model and its changes, in plain numbers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from instrument.diagnosis import changes
from instrument.diagnosis.accounts import shares_of_wait
from instrument.diagnosis.changes import Loader
from instrument.diagnosis.model import Cost, Flow, Lane, Run, gain, step_gain
from instrument.diagnosis.prices import HIGH, LIKELY, LOW, Batch, Prices
from instrument.reading.evidence import Speeds

MS = 1e6


def flow(*costs, loop=0, cores=8, feeders=()):
    """Under the best outlook, in which work takes no longer for running side by side."""
    lane = Lane(costs=list(costs), feeders=list(feeders))
    return Flow(Cost(blocked=loop), lane, cores, Prices(outlook=HIGH))


def pool(*costs, workers=1, buffer=100, **fields):
    return Lane("pool", workers, buffer=buffer, costs=list(costs), **fields)


@pytest.mark.parametrize(
    ("made", "period"),
    [
        (flow(Cost(cpu=3), Cost(blocked=4), loop=5), 12),
        (flow(Cost(cpu=3, gil=9, no_core=9)), 3),
        (flow(loop=5, feeders=[pool(Cost(blocked=40), workers=4)]), 10),
        (flow(loop=15, feeders=[pool(Cost(blocked=40), workers=4)]), 15),
        (flow(cores=2, feeders=[pool(Cost(cpu=40), workers=8, processes=True)]), 20),
        (flow(cores=2, feeders=[pool(Cost(cpu=40), workers=8, unseen_cpu=20)]), 30),
        (flow(feeders=[pool(Cost(cpu=40, holds_gil=True), workers=8)]), 40),
        (flow(feeders=[pool(Cost(cpu=40, holds_gil=True), workers=8, processes=True)]), 5),
        (flow(feeders=[pool(workers=2, feeders=[pool(Cost(blocked=60), workers=3)])]), 10),
        # A buffer of 2 hides two of a step's eight items.
        (flow(loop=10, feeders=[pool(Cost(blocked=8), buffer=2, demand=8)]), 16),
        # Four threads make the other six in two rounds.
        (flow(loop=10, feeders=[pool(Cost(blocked=8), workers=4, buffer=2, demand=8)]), 12),
    ],
)
def test_a_step_takes_as_long_as_the_tightest_limit(made, period):
    assert made.period() == approx(period)


@pytest.mark.parametrize(("buffer", "period"), [(2, 2.16), (50, 1.59), (1000, 1.25)])
def test_only_a_buffer_hides_a_long_stall(buffer, period):
    rare = Cost(blocked=20, stalls=((100, 0.01),))
    made = flow(loop=1, feeders=[pool(rare, workers=16, buffer=buffer)])
    assert made.period() == approx(period, rel=0.01)


@pytest.mark.parametrize(
    ("cost", "bound"),
    [
        (Cost(cpu=6, blocked=4), "cpu"),
        (Cost(cpu=4, blocked=6), "blocked"),
        (Cost(cpu=4, blocked=1, no_core=20), "cpu"),
        (Cost(cpu=1, blocked=9, no_core=20), "blocked"),
        (Cost(cpu=7, gil=3), "gil"),
        (Cost(cpu=8, gil=2), "cpu"),
        (Cost(blocked=6, gil=4), "blocked"),
    ],
)
def test_what_a_cost_is_bound_by(cost, bound):
    assert cost.bound == bound


def test_a_short_pass_waits_for_its_first_batch_and_leaves_threads_idle():
    workers = pool(Cost(blocked=80), workers=8, starts=1)
    assert flow(loop=5, feeders=[workers]).pass_time(16) == approx(80 + 8 * 10 + 8 * 5)
    assert flow(feeders=[pool(Cost(blocked=80), workers=8)]).pass_time(9) == approx(160)
    crowded = pool(Cost(cpu=80), workers=8, starts=1, processes=True)
    assert flow(loop=5, cores=2, feeders=[crowded]).pass_time(8) == approx(320 + 8 * 5)


@pytest.mark.parametrize(
    ("gil", "step", "holders"),
    [(0.5, 20, []), (1, 20, ["waits"]), (3, 20, ["waits", "fits"]), (3, 40, ["waits"])],
)
def test_who_is_taken_to_hold_the_gil(gil, step, holders):
    made = flow(Cost("waits", cpu=4, gil=gil), Cost("fits", cpu=10), Cost("too long", cpu=50))
    made.mark_contenders(step)
    assert [cost.site for cost in made.costs() if cost.holds_gil] == holders


def test_start_up_that_comes_once_is_no_lasting_gain():
    before = flow(loop=10, feeders=[pool(launch_ns=300, boot_ns=200, starts=2)])
    after = before.clone()
    changes.keep_workers(after, Loader("pool"))
    once, always = (Run(before, 2, 100, 2000, 1000, 1000, share) for share in (0, 1))
    assert [once.saved_ns(after), once.saved_ns(after, lasting=True)] == approx([500, 0])
    assert always.saved_ns(after, lasting=True) == approx(500)


def test_an_unexplained_wait_is_not_promised_away():
    assert step_gain(0.5, wait=0.9, unexplained=0) == approx(2)
    assert step_gain(0.5, wait=0.9, unexplained=0.5) == approx(4 / 3)
    assert step_gain(0.1, wait=0.5, unexplained=0) == approx(2)


def plain_loader(**fields):
    costs = Cost("loader", items=1), Cost("data", cpu=40 * MS), Cost("pin", cpu=MS, items=1)
    made = flow(*costs, Cost("sampler", cpu=2 * MS, kind="sampler"), loop=MS)
    return made, Loader("loader", behind=frozenset({"data"}), pinning=frozenset({"pin"}), **fields)


def test_workers_take_the_dataset_and_leave_the_sampler():
    made, loader = plain_loader()
    changes.set_loader_workers(made, loader, 4)
    assert made.period() == approx(10 * MS, rel=0.01) and made.serial == approx(3 * MS, rel=0.05)
    assert [lane.queue for lane in made.lane.feeders] == ["loader", "pin"]
    changes.set_loader_workers(made, Loader("loader", 4, pinning=loader.pinning), 0)
    assert made.period() == approx(44 * MS) and not made.lane.feeders


def test_what_every_worker_repeats_is_not_divided():
    made, loader = plain_loader(repeated=frozenset({"data"}))
    changes.set_loader_workers(made, loader, 4)
    assert made.period() == approx(40 * MS, rel=0.01)


@pytest.mark.parametrize(
    "dearer", [{"forks": False}, {"resident_bytes": 4 * 10**10}, {"epochs": 9}], ids=str
)
def test_what_makes_workers_dear_to_start(dearer):
    (usual, loader), (made, other) = plain_loader(), plain_loader(**dearer)
    changes.set_loader_workers(usual, loader, 4)
    changes.set_loader_workers(made, other, 4)
    assert made.start_time() > 4 * usual.start_time() > 0


def test_more_workers_than_cores_take_longer_to_boot():
    made = flow(cores=2, feeders=[pool(workers=2, launch_ns=30 * MS, boot_ns=125 * MS, starts=1)])
    changes.set_loader_workers(made, Loader("pool", 2), 8)
    assert made.start_time() == approx((4 * 30 + 4 * 125) * MS)


def test_packing_saves_only_transfer():
    many = Batch(tensors=100, tensor_bytes=10_000)
    costs = Cost("pool", cpu=30, kind="transfer"), Cost("pool", cpu=5), Cost("data", cpu=7)
    made = flow(*costs).clone(LIKELY)
    changes.send_instead(made, Loader("pool", batch=many), many.packed())
    assert [cost.cpu for cost in made.costs()] == [approx(30 * 12 / 204, abs=0.1), 5, 7]


def test_a_view_is_priced_by_its_storage():
    whole, view = Batch(1, 8 << 20), Batch(1, 1 << 10, storage_bytes=8 << 20)
    assert Prices().transfer(view) == Prices().transfer(whole) > Prices().transfer(view.cloned())


def test_prices_follow_the_machine_and_the_outlook():
    def of(prices):
        batch = Batch(3, 1e6, 1e6, 1e4)
        return [*prices.transfer(batch), prices.fork(), prices.boot(0, True), prices.item(True)]

    slower = Prices(Speeds(*(3 * each for each in Speeds())))
    assert of(slower) == approx([3 * each for each in of(Prices())])
    assert all(a > b for a, b in zip(of(Prices(outlook=LOW)), of(Prices()), strict=True))


@pytest.mark.parametrize(("buffer", "period"), [(4, 20 + 7.5), (16, 20)])
def test_batches_that_are_taken_at_once_need_a_buffer_for_all(buffer, period):
    workers = pool(Cost(blocked=20), workers=2, buffer=buffer, burst=16)
    assert flow(loop=20, feeders=[workers]).period() == approx(period)


def test_processes_end_a_fight_over_the_gil_and_threads_do_not():
    for processes, period in ((True, 10 * MS), (False, 40 * MS)):
        made = flow(Cost("decode", cpu=40 * MS, items=1, holds_gil=True))
        changes.parallelise(made, "decode", 4, processes)
        assert made.period() == approx(period, rel=0.01)
    changes.parallelise(made, "decode", 8, True)
    assert [(lane.workers, lane.buffer) for lane in made.lanes()[1:]] == [(8, 16)]


def test_a_prefetch_overlaps_loading_with_the_loop():
    made = flow(Cost("read", blocked=8 * MS), loop=10 * MS)
    changes.prefetch(made, 2)
    assert made.period() == approx(10 * MS, rel=0.01)


times = st.floats(0, 100).map(lambda ms: round(ms, 2) * MS)
costs = st.builds(
    Cost, st.sampled_from("abc"), times, times, times, times, st.just(1.0), holds_gil=st.booleans()
)


def lanes(feeders):
    return st.builds(
        Lane,
        st.sampled_from("xyz"),
        st.integers(1, 8),
        st.booleans(),
        st.integers(1, 16),
        st.integers(1, 16),
        times,
        st.lists(costs, min_size=1, max_size=3),
        feeders,
        starts=st.integers(0, 2),
    )


feeders = st.lists(lanes(st.lists(lanes(st.builds(list)), max_size=1)), max_size=2)
own_lanes = st.builds(Lane, costs=st.lists(costs, min_size=1, max_size=3), feeders=feeders)
flows = st.builds(Flow, st.builds(Cost, cpu=times, blocked=times), own_lanes, st.floats(1, 16))
factors = st.floats(1, 50)


def faster(made, factor):
    changed = made.clone()
    changes.speed_up(changed, {"a": factor})
    return changed


@given(flows, factors, factors, st.integers(1, 300))
def test_more_speed_never_predicts_less(made, first, second, steps):
    less, more = faster(made, first), faster(made, first * second)
    assert more.period() <= less.period() * 1.000001 <= made.period() * 1.00001
    assert more.pass_time(steps) <= less.pass_time(steps) * 1.000001


@given(flows, factors)
def test_no_step_gains_more_than_its_stage(made, factor):
    assert made.period() / faster(made, factor).period() <= factor * 1.000001


@given(flows, factors)
def test_more_cores_never_predict_less(made, factor):
    assert Flow(made.loop, made.lane, made.cores * factor).period() <= made.period()


@given(flows, factors, st.floats(0, 0.99), st.floats(0, 1))
def test_no_gain_exceeds_what_the_wait_allows(made, factor, wait, unexplained):
    total, changed = 100 * made.period() + MS, faster(made, factor)
    run = Run(made, 1, 100, total, total * (1 - unexplained), total * wait)
    ratio = changed.period() / made.period()
    for each in (gain(total, run.saved_ns(changed)), step_gain(ratio, wait, unexplained)):
        assert 0.999999 <= each <= 1.000001 / (1 - wait)


@given(flows)
def test_a_clone_is_changed_alone(made):
    before = repr(made)
    changes.prefetch(faster(made, 2), 2)
    assert repr(made) == before


@given(flows, times, times)
def test_the_shares_of_a_wait_sum_to_one(made, wait, own):
    shares = shares_of_wait(made, wait, wait + own)
    assert sum(shares.values()) == approx(1) and min(shares.values()) > 0
