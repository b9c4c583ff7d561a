"""Whether the wait changed as the run went on."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from instrument.diagnosis import thresholds


class Stretch(NamedTuple):
    """Some steps, without the first of each pass."""

    steps: int = 0
    wait_ns: float = 0.0
    own_ns: float = 0.0

    @classmethod
    def joined(cls, parts: Sequence[Stretch]) -> Stretch:
        return cls(*map(sum, zip(*parts, strict=True)))

    @property
    def wait_a_step(self) -> float:
        return self.wait_ns / max(1, self.steps)

    @property
    def wait_fraction(self) -> float:
        return self.wait_ns / (self.wait_ns + self.own_ns or 1)


class Onset(NamedTuple):
    window: int
    offset: int  # steps into it


def waits_longer(slow: Stretch, quick: Stretch) -> bool:
    """By enough that it alone makes a step markedly slower."""
    if min(slow.steps, quick.steps) < thresholds.FEWEST_STEPS_TO_COMPARE:
        return False
    step = (quick.wait_ns + quick.own_ns) / quick.steps
    slower = step + slow.wait_a_step - quick.wait_a_step > thresholds.SLOWER * step
    longer = slow.wait_a_step > thresholds.WAITS_LONGER * quick.wait_a_step
    return slower and longer and slow.wait_fraction > thresholds.STARVED_ABOVE


def only_loads_slower(slow: Stretch, quick: Stretch) -> bool:
    """Where the loop's own work is slower alike, the machine is to blame and not the loading."""
    if slow.wait_fraction > 1 - thresholds.DOES_NOTHING:
        return True
    return slow.wait_ns * quick.own_ns > thresholds.WAITS_LONGER * quick.wait_ns * slow.own_ns


def slowdown(windows: Sequence[Stretch], buffered: float = 0) -> Onset | None:
    """Where the wait rose for good. The first `buffered` steps may have come from full queues."""

    def contrast(split: int) -> float:
        before, after = Stretch.joined(windows[:split]), Stretch.joined(windows[split:])
        rise = after.wait_a_step - before.wait_a_step
        return rise * (before.steps * after.steps) ** 0.5 if before.steps > buffered else 0

    split = max(range(1, len(windows) - 1), key=contrast, default=0)
    if not split or contrast(split) <= 0:
        return None
    # Medians, so that one stall is no slowdown.
    before, after = typical(windows[:split]), typical(windows[split:])
    if not waits_longer(after, before):
        return None
    base = typical(windows[: max(1, int(thresholds.BASELINE * split))]).wait_a_step
    rise = after.wait_a_step - base
    while split > 1 and windows[split - 1].wait_a_step > base + thresholds.ONSET * rise:
        split -= 1
    onset = windows[split]
    slow_share = (onset.wait_a_step - base) / (windows[split + 1].wait_a_step - base or 1)
    return Onset(split, round(onset.steps * (1 - min(1, max(0, slow_share)))))


def typical(windows: Sequence[Stretch]) -> Stretch:
    whole = Stretch.joined(windows)
    median = statistics.median_low(each.wait_a_step for each in windows)
    return whole._replace(wait_ns=median * whole.steps)
