import pytest
from hypothesis import given
from hypothesis import strategies as st

from instrument.diagnosis.trends import Onset, Stretch, slowdown, waits_longer


def stretch(wait, own=10, steps=10):
    return Stretch(steps, wait * steps, own * steps)


@pytest.mark.parametrize(
    ("slow", "quick", "answer"),
    [
        (stretch(5), stretch(1), True),
        (stretch(5, steps=7), stretch(1), False),
        (stretch(3), stretch(1), False),  # a step is less than a quarter slower
        (stretch(140), stretch(100), False),
        (stretch(160), stretch(100), True),
        (stretch(5, own=100), stretch(1), False),  # it is still fed
    ],
)
def test_what_counts_as_waiting_longer(slow, quick, answer):
    assert waits_longer(slow, quick) is answer


@pytest.mark.parametrize(
    ("waits", "onset"),
    [
        ([1] * 6 + [20] * 4, Onset(6, 0)),
        ([0] * 6 + [14, 20, 20, 20], Onset(6, 3)),
        ([0, 0, 0, 0, 2, 8, 12, 16, 20, 20, 20], Onset(5, 3)),
        ([5] * 10, None),
        ([20] * 5 + [1] * 5, None),
        ([1] * 6 + [500, 1, 1, 1], None),
        ([1] * 9 + [500], None),
        ([1, 20], None),
        ([], None),
    ],
)
def test_a_slowdown_is_a_rise_that_lasts(waits, onset):
    assert slowdown([stretch(wait) for wait in waits]) == onset


def test_a_full_buffer_that_drains_is_no_slowdown():
    windows = [stretch(wait) for wait in [0, 0] + [20] * 8]
    assert slowdown(windows) == Onset(2, 0) and slowdown(windows, buffered=60) is None


@given(st.lists(st.floats(10, 14), max_size=40))
def test_noise_is_no_slowdown(waits):
    assert slowdown([stretch(wait) for wait in waits]) is None
