from hypothesis import given
from hypothesis import strategies as st
from pytest import approx, mark

from instrument.diagnosis.accounts import UNEXPLAINED, Reason, Timings, settle, shares_of_wait
from instrument.diagnosis.model import Cost, Flow, Lane

DECODE, CROP = Reason("stage", "decode"), Reason("stage", "crop")
SAMPLER, STARTUP = Reason("sampler", "order"), Reason("startup", "loader")


def waits(**timings):
    return settle(Timings(**timings), {DECODE: 1}, SAMPLER, STARTUP).waits


@given(st.integers(1, 5), st.integers(0, 50), st.lists(st.floats(0, 1e9), min_size=7, max_size=7))
def test_every_nanosecond_is_counted_once(passes, steps, times):
    own, wait, first, last, launch, early, sampler = times
    for queues in (False, True):
        timings = Timings(
            *(passes, steps, own, wait, first, last, launch),
            *(min(early, wait), min(steps, 3), sampler, queues),
        )
        books = settle(timings, {DECODE: 0.75, UNEXPLAINED: 0.25}, SAMPLER, STARTUP)
        assert books.total_ns == approx(own + wait + first + last + launch, abs=1e-3)
        assert list(books.waits.values()) == sorted(books.waits.values(), reverse=True)


def test_only_what_a_first_step_waits_beyond_the_usual_is_start_up():
    assert waits(passes=2, steps=10, wait_ns=100, first_ns=20) == {DECODE: 120}
    assert waits(passes=2, steps=10, wait_ns=100, first_ns=70, launch_ns=5) == {
        DECODE: 120,
        STARTUP: 55,
    }


def test_making_a_samplers_order_is_not_start_up():
    assert waits(passes=1, steps=10, wait_ns=100, first_ns=70, sampler_ns=60)[SAMPLER] == 60


def test_waiting_for_the_other_workers_first_batches_is_start_up():
    found = waits(passes=1, steps=11, wait_ns=600, early_ns=500, early_steps=1, has_queues=True)
    assert found == {STARTUP: 480, DECODE: 120}


def test_a_slow_end_is_work_unless_something_has_to_stop():
    usual = {"passes": 1, "steps": 10, "wait_ns": 100, "last_ns": 50}
    assert waits(**usual) == {DECODE: 150}
    assert waits(**usual, has_queues=True) == {DECODE: 110, STARTUP: 40}


def test_a_lone_first_step_is_its_stages_unless_workers_start():
    assert waits(passes=1, first_ns=70) == {DECODE: 70}
    assert waits(passes=1, first_ns=70, has_queues=True) == {STARTUP: 70}


def test_the_verdict_counts_start_up_as_far_as_it_recurs():
    timings = Timings(passes=2, steps=10, wait_ns=100, first_ns=120)
    books = settle(timings, {DECODE: 1}, SAMPLER, STARTUP)
    assert books.counted(None) == {DECODE: 100}
    assert books.counted(0.5) == {DECODE: 120, STARTUP: 50}


def test_time_in_no_stage_is_unexplained():
    made = Flow(Cost(), Lane(costs=[Cost("decode", cpu=3), Cost("crop", blocked=1)]), 1)
    assert shares_of_wait(made, 10, 20) == approx({UNEXPLAINED: 0.6, DECODE: 0.3, CROP: 0.1})
    assert shares_of_wait(Flow(Cost(), Lane(), 1), 10, 20) == {UNEXPLAINED: 1}


@mark.parametrize(
    ("work", "waited", "share"), [(90, 20, 1), (80, 20, 0.4), (90, 2, 2 / 32), (10, 20, 0.2)]
)
def test_a_busy_producer_that_is_waited_for_takes_all_the_blame(work, waited, share):
    behind = Lane("queue", waited=waited, costs=[Cost("decode", blocked=work)])
    made = Flow(Cost(), Lane(costs=[Cost("crop", cpu=30)], feeders=[behind]), 4)
    assert shares_of_wait(made, 30 + waited, 100)[DECODE] == approx(share)
