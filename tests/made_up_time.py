"""A clock for the tuner that moves only when it is told to, and a loop's parts that move it."""

import pytest

from instrument.tuning import loops, own_reader, readers, session, sources, timing, tuner

TIMED = (loops, own_reader, readers, session, sources, timing, tuner)


class Clock:
    now, installed = 0.0, None

    def __call__(self):
        return self.advance(1e-7)

    def advance(self, seconds):
        self.now += seconds
        return self.now

    def install(self, put=setattr):
        for module in TIMED:
            put(module, "monotonic", self)
        put(timing, "thread_time", lambda: 0.0)  # made-up work takes no CPU time
        put(Clock, "installed", self)


def spend(seconds):
    """In a worker this moves only that process's copy, so its loading seems free to the loop.

    The clock hangs on its class, where the tuner does not take it for the state of a dataset.
    """
    Clock.installed.advance(seconds)


class Slow:
    """A batch of two takes a second."""

    def __init__(self, size=40):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        spend(0.5)
        return index


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    clock.install(monkeypatch.setattr)
    return clock
