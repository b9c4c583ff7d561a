"""The controllers, against a made-up machine."""

import itertools
import random
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from datapipes.pools import budget
from datapipes.pools.sizing import BufferSizer, PoolSizer, Room, Window
from instrument.base import machine
from instrument.base.sizes import Why


class Job(NamedTuple):
    """Milliseconds for an item."""

    blocked: float = 0
    native: float = 0
    python: float = 0
    step: float = 0.01
    cores: float = 8
    at_once: int = 1000  # that a server takes

    def rate(self, size):
        cpu = self.native + self.python
        limits = (
            min(size, self.at_once) / (self.blocked + cpu),
            self.cores / max(cpu, 1e-9),
            1 / max(self.python, 1e-9),
            1 / self.step,
        )
        return 1000 * min(limits)

    def window(self, size, noise=1.0):
        rate = self.rate(size) * noise
        waited = max(0, 1 - rate / noise * self.step / 1000)
        busy = size if waited > 1e-6 else rate * (self.blocked + self.native + self.python) / 1000
        return Window(1, rate, waited, busy, rate / noise * (self.native + self.python) / 1000)


def sizes(job, windows=60, sizer=None, workers=1000, noise=0.0):
    sizer, chance = sizer or PoolSizer(1, 128, share_a_gil=True), random.Random(0)
    for _ in range(windows):
        window = job.window(sizer.size, 1 + chance.uniform(-noise, noise))
        yield sizer.update(window, Room(job.cores, workers))


def settled(job, **options):
    sizer = options.setdefault("sizer", PoolSizer(1, 128, share_a_gil=True))
    list(sizes(job, 15, **options))
    return sizer.size, sizer.why


@pytest.mark.parametrize(
    ("job", "least", "most", "why"),
    [
        (Job(blocked=20, step=1), 20, 30, Why.FED),
        (Job(blocked=100), 128, 128, Why.MOST),
        (Job(blocked=20, at_once=8), 8, 8, Why.NO_GAIN),
        (Job(native=5), 8, 9, Why.CORES),
        (Job(native=5, cores=2), 2, 2, Why.CORES),
        (Job(python=5), 1, 1, Why.GIL),
        (Job(blocked=15, python=5), 4, 6, Why.GIL),
        (Job(native=5, step=50), 1, 1, Why.FED),
    ],
)
def test_where_it_stops_and_why(job, least, most, why):
    size, reason = settled(job)
    assert least <= size <= most and reason is why


def test_a_short_window_counts_only_where_workers_plainly_lack():
    sizer, room = PoolSizer(1, 128, share_a_gil=True), Room(8, 999)
    first = Window(0.02, 1, waited=0.02, busy=0.02, cpu=0)
    assert sizer.is_plain(first) and not sizer.is_plain(first._replace(waited=0.01))
    assert sizer.update(first, room) == 8
    second = Window(0.02, 8, waited=0.02, busy=0.16, cpu=0)
    assert sizer.is_plain(second)
    for doubt in ({"items": 7}, {"cpu": 0.015}, {"seconds": 0.08, "waited": 0.08}):
        assert not sizer.is_plain(second._replace(**doubt))


def test_one_quick_call_at_the_start_does_not_hold_it_back():
    sizer = PoolSizer(1, 128, share_a_gil=True)
    sizer.update(Window(0.02, 1, waited=0.02, busy=0.02, cpu=0), Room(8, 999))
    assert list(sizes(Job(blocked=200), 4, sizer)) == [1, 8, 64, 128]


def test_memory_bounds_it():
    assert settled(Job(blocked=20), workers=5) == (5, Why.MEMORY)
    assert settled(Job(blocked=20), sizer=PoolSizer(64, 128, True), workers=0) == (1, Why.MEMORY)


@pytest.mark.parametrize(
    ("first", "then", "least", "most"),
    [
        (Job(blocked=20, step=0.5), Job(blocked=20, step=10), 2, 4),
        (Job(python=5), Job(blocked=20, step=1), 20, 30),
        (Job(blocked=50, native=0.1), Job(native=5, cores=4), 4, 5),
    ],
)
def test_it_follows_a_change(first, then, least, most):
    for before in range(20, 60):  # whatever it was trying at the time
        sizer = PoolSizer(1, 128, share_a_gil=True)
        list(sizes(first, before, sizer))
        list(sizes(then, 10, sizer))
        assert least <= settled(then, sizer=sizer)[0] <= most, before


JOBS = st.builds(
    Job,
    blocked=st.sampled_from([0, 1, 5, 20, 200]),
    native=st.sampled_from([0, 0.5, 5, 30]),
    python=st.sampled_from([0.01, 0.5, 5]),
    step=st.sampled_from([0.01, 1, 10]),
    cores=st.sampled_from([1, 2, 8, 64]),
    at_once=st.sampled_from([6, 1000]),
)


@given(JOBS)
def test_it_is_near_the_best_size_and_then_stays(job):
    chosen = list(sizes(job, 400, noise=0.02))
    best = max(map(job.rate, range(1, 129)))
    assert min(map(job.rate, chosen[20:])) > 0.87 * best
    assert sum(a != b for a, b in itertools.pairwise(chosen[40:])) <= 6


def test_a_size_that_proved_too_small_is_not_tried_for_ever():
    sizer, chosen = PoolSizer(32, 128, True), []
    for _ in range(300):  # uneven calls: four workers' work, which takes twelve to hide
        waited = 0.2 * (sizer.size < 12)
        chosen.append(sizer.update(Window(1, 1000 * (1 - waited), waited, 4, 0), Room(8, 99)))
    assert len(set(chosen[60:])) == 1 and 12 <= chosen[-1] < 32


def buffer_sizes(sizer, burst, items=3000, room=1024):
    """The producer is instant, but stalls for `burst` steps after every 100 items."""
    ready = 0
    for number in range(items):
        is_stalled = number % (100 + burst) >= 100
        ready = ready if is_stalled else sizer.size
        yield sizer.update(ready, not is_stalled, room)
        ready = max(0, ready - 1)


def test_a_buffer_covers_bursts_and_shrinks_after_them():
    sizer = BufferSizer(2)
    chosen = list(buffer_sizes(sizer, 20))
    assert 20 < chosen[-1] <= 64 and len(set(chosen[1000:])) == 1
    assert list(buffer_sizes(sizer, 0))[-1] <= 4 and sizer.why is Why.FED
    assert max(buffer_sizes(BufferSizer(2), 20, room=6)) == 6


def test_a_buffer_behind_a_slow_source_stays_small():
    sizer = BufferSizer(2)
    assert {sizer.update(0, False, 1024) for _ in range(200)} == {2}
    assert sizer.why is Why.SLOW_SOURCE


def test_stages_and_ranks_divide_the_machine(monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 16)
    monkeypatch.setattr(machine, "available_bytes", lambda: 8000)
    monkeypatch.setattr(budget, "_claims", set())
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    first, second = budget.Claim(), budget.Claim()
    first.cores, first.memory = 3, 100
    assert (second.cores_left(), second.memory_left()) == (5, 900)
    first.cores = 8
    assert second.cores_left() == 4
    first.release()
    assert second.cores_left() == 8
