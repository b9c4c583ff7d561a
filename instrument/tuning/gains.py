"""How much faster one setting's stretches were than another's, and how sure that is."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from instrument.tuning.stretches import Epoch, Stretch

EQUAL = 1.05  # settings that differ by less are equally fast
_STUDENT = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23)  # 95%, by freedom


class Gain(NamedTuple):
    speedup: float
    noise: float  # half the width of its 95% interval; infinite after a single stretch

    @property
    def is_real(self) -> bool:
        return self.speedup >= EQUAL and self.speedup - self.noise > 1


def epoch_seconds(stretches: Sequence[Stretch], epoch: Epoch) -> float:
    total = sum(epoch.seconds(each) * each.batches for each in stretches)
    return total / sum(each.batches for each in stretches)


def gain(before: Sequence[Stretch], after: Sequence[Stretch], epoch: Epoch) -> Gain:
    speedup = epoch_seconds(before, epoch) / epoch_seconds(after, epoch)
    if min(len(before), len(after)) < 2:
        return Gain(speedup, math.inf)
    sides, freedom = [_scatter(before, epoch), _scatter(after, epoch)], len(before) + len(after) - 2
    # Two stretches may agree by luck, so neither side counts as steadier than both together.
    pooled = sum(squares for squares, _, _ in sides) / freedom
    variance = sum(max(pooled, squares / (count - 1)) / time for squares, count, time in sides)
    student = _STUDENT[freedom - 1] if freedom <= len(_STUDENT) else 1.96 + 2.7 / freedom
    return Gain(speedup, speedup * student * math.sqrt(variance))


def _scatter(stretches: Sequence[Stretch], epoch: Epoch) -> tuple[float, int, float]:
    """The relative squares, weighted by time as a longer stretch is steadier; count; that time."""
    mean = epoch_seconds(stretches, epoch)
    times = [each.batches * mean / epoch.batches for each in stretches]
    squares = [(epoch.seconds(each) / mean - 1) ** 2 for each in stretches]
    return sum(map(operator.mul, squares, times)), len(times), sum(times)
