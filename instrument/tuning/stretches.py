"""A stretch is a run of steps with one setting. Its times say what a whole epoch would take."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from instrument.tuning.settings import Setting

SHORTEST_STEP_S = 0.001  # a shorter time between two batches may be within a burst


class Stretch(NamedTuple):
    setting: Setting | None  # None: the batches came from memory
    period: float = 0.0  # seconds for each batch, once the loader runs
    startup: float = 0.0  # the seconds that an epoch takes beyond its batches' periods
    batches: int = 0  # that were timed
    wait: float = 0.0  # the part of a period that the loop spent in the loader
    is_uneven: bool = False
    own_cpu: float = 0.0  # seconds for each batch, spent in the loader by the loop's thread
    workers_cpu: float = 0.0
    has_library_threads: bool = False
    worker_bytes: int = 0
    seconds: float = 0.0  # all that it took
    error: str | None = None


class Epoch(NamedTuple):
    batches: int
    aside: float = 0.0  # seconds for each batch that go to validation and the like

    def seconds(self, stretch: Stretch) -> float:
        return stretch.startup + self.batches * (stretch.period + self.aside)


def steps_among(gaps: Sequence[float]) -> list[int]:
    """Which of the times between two batches hold a step. The longest may be a compiler's."""
    usual = sorted(gaps)[:-1]
    least = max(SHORTEST_STEP_S, statistics.fmean(usual) / 2) if usual else math.inf
    return [at for at, gap in enumerate(gaps) if gap > least]


def burst_of(gaps: Sequence[float]) -> int:
    """How many batches the loop takes at once, as under gradient accumulation."""
    distances = [later - earlier for earlier, later in pairwise(steps_among(gaps))]
    usual = statistics.median_low(distances) if distances else 1
    return usual if 2 * distances.count(usual) > max(2, len(distances)) else 1


class Rhythm(NamedTuple):
    """Workers deliver in rounds and the loop takes in bursts, so only whole cycles are timed."""

    workers: int
    burst: int

    @property
    def first(self) -> int:
        """The batch that timing begins with: each worker has delivered, and a step has run."""
        return max(self.workers - 1, self.burst)

    @property
    def cycle(self) -> int:
        size = max(1, self.workers)
        both = math.lcm(size, self.burst)
        return both if both <= 3 * max(size, self.burst) else self.burst * -(-size // self.burst)

    def batches_for(self, wanted: float) -> int:
        fewest = 1 if self.burst > max(1, self.workers) else 2
        return self.first + 1 + self.cycle * max(fewest, round(wanted / self.cycle))

    def window(self, batches: int) -> tuple[int, int] | None:
        cycles = (batches - 1 - self.first) // self.cycle
        last = self.first + cycles * self.cycle
        # Workers that are ahead fill their queue at first, and take cores from the step.
        settling = min(2, cycles // 4) if self.workers else 0
        return (self.first + settling * self.cycle, last) if cycles > 0 else None


def timed(
    setting: Setting | None,
    rhythm: Rhythm,
    arrivals: Sequence[float],
    waits: Sequence[float],
    step: float,
) -> Stretch:
    """`arrivals` count from the loader's start. `step` is the time after an epoch's last batch."""
    count = len(arrivals)
    if (window := rhythm.window(count)) is None:  # an epoch of a few batches
        wait, whole = sum(waits[1:]) / count, arrivals[-1] + step
        period = min(whole / count, wait + step / rhythm.burst)
        return Stretch(setting, period, whole - count * period, count, wait)
    first, last = window
    period, waits = (arrivals[last] - arrivals[first]) / (last - first), waits[first + 1 : last + 1]
    # An epoch ends with the step after a burst's last batch, wherever in one the stretch has ended.
    ends = [arrivals[at] + step - (at + 1) * period for at in range(count - rhythm.burst, count)]
    return Stretch(
        setting,
        period,
        # Without workers nothing overlaps, so only a slow first batch is start-up.
        min(ends) if rhythm.workers else max(0.0, arrivals[0] - max(waits)),
        last - first,
        statistics.fmean(waits),
        is_uneven=max(waits) > 1.5 * max(1, rhythm.workers) * period,
    )


def of_all_ranks(stretches: Sequence[Stretch], epoch: Epoch) -> Stretch:
    """The slowest rank sets the pace. The others wait for it in their steps, and not for data."""
    if failed := [each for each in stretches if each.error]:
        return failed[0]
    if not all(each.batches for each in stretches):
        return Stretch(stretches[0].setting)
    slowest = max(stretches, key=epoch.seconds)
    starved = max(stretches, key=lambda each: each.wait)
    return starved._replace(period=slowest.period, startup=slowest.startup)
