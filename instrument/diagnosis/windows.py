"""A loop's past, cut into passes and into windows that are long enough to judge."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from instrument.diagnosis import thresholds
from instrument.diagnosis.measuring import is_read_for_main
from instrument.diagnosis.scope import Scope, gained, sums_before
from instrument.diagnosis.trends import Stretch
from instrument.reading.catalog import SiteSummary


class Cut(NamedTuple):
    start_ns: int
    end_ns: int
    first_step: int
    steps: int
    epoch: int


def passes(scope: Scope, root: SiteSummary) -> list[Cut]:
    """The passes of a very long run are merged as they age."""
    moments = scope.moments(root)
    if not moments:
        return []
    times = sorted({moments[0], *scope.pass_starts(root), moments[-1]})
    return [cut for cut in _cuts(root, times) if cut.steps]


def windows(scope: Scope, root: SiteSummary, fewest_steps: int) -> list[Cut]:
    """None spans the start of a pass, unless whole passes have been merged."""
    moments, found = scope.moments(root), []
    for whole in passes(scope, root):
        merged: list[Cut] = []
        for cut in _cuts(root, [t for t in moments if whole.start_ns <= t <= whole.end_ns]):
            if merged and merged[-1].steps < fewest_steps:
                merged[-1] = _joined(merged[-1], cut)
            elif cut.steps or not merged:
                merged.append(cut)
            elif cut.first_step < whole.first_step + whole.steps:  # one long step
                merged[-1] = _joined(merged[-1], cut)
        merged[-1] = merged[-1]._replace(end_ns=whole.end_ns)
        if len(merged) > 1 and merged[-1].steps < fewest_steps:
            merged[-2:] = [_joined(*merged[-2:])]
        found += merged
    return found


def fewest_steps(threads: int) -> int:
    """Workers deliver together, so a window has to hold a round of them."""
    return max(thresholds.FEWEST_STEPS, threads) + 1


def stretch(root: SiteSummary, start_ns: int, end_ns: int, idle: float) -> Stretch:
    """`idle` is the share of the host's wait in which the device waited too."""
    sums = gained(root, start_ns, end_ns)
    if is_read_for_main(root.totals.sums):
        steps, wait, own = sums.steps, sums.taker_wait_ns, sums.taker_ns - sums.taker_wait_ns
    else:
        steps, wait = max(0, sums.steps - sums.early_calls), sums.wait_ns - sums.early_wait_ns
        own = round(sums.loop_ns * steps / max(1, sums.steps))
    return Stretch(steps, max(0, wait) * idle, own + max(0, wait) * (1 - idle))


def _cuts(root: SiteSummary, times: list[int]) -> list[Cut]:
    counts = [sums_before(root, time) for time in times]
    return [
        Cut(
            start,
            end,
            sum(before),
            sum(after) - sum(before),
            before[0] - (after[0] == before[0] > 0),
        )
        for (start, before), (end, after) in itertools.pairwise(zip(times, counts, strict=True))
    ]


def _joined(first: Cut, second: Cut) -> Cut:
    epoch = first.epoch if first.steps else second.epoch  # a pass is counted at its first step
    return first._replace(end_ns=second.end_ns, steps=first.steps + second.steps, epoch=epoch)
