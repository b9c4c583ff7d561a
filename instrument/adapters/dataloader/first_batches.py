"""What a loop's first batches are made of, and whether it takes several of them at once."""

from __future__ import annotations

import itertools
import statistics
from collections import Counter

from _native.stages import running, tallies
from _native.system.clock import now_ns
from instrument.adapters.dataloader import obstacles
from instrument.adapters.weighing import weigh
from instrument.reading.evidence import BURST, STORAGE
from instrument.stage import Stage

WEIGHED, TIMED, EVERY = 3, 256, 8
BRIEF = 0.25  # of the mean gap between two batches
MOSTLY = 0.6


class FirstBatches:
    def __init__(self) -> None:
        self.count = self.given_at = 0
        self.gaps: list[int] = []

    def add(self, loader: Stage, batch: object, asked_at: int, is_first: bool) -> None:
        self.count += 1
        if self.count <= WEIGHED:
            _weigh(loader, batch)
        if self.given_at and not is_first:
            self.gaps.append(asked_at - self.given_at)
            if len(self.gaps) % EVERY == 0:
                tallies.put(loader.part("start"), BURST, [burst_in(self.gaps)])
        self.given_at = now_ns()


def _weigh(loader: Stage, batch: object) -> None:
    found, start = weigh(batch), loader.part("start")
    running.add(loader, **found.counters())
    tallies.add(start, STORAGE, [1, found.storage_bytes])
    if found.unsendable is not None and not loader.definition["workers"]:
        obstacles.note(start, "unsendable", found.unsendable)


def burst_in(gaps: list[int]) -> int:
    """How many batches come between two long gaps, if that is mostly the same."""
    brief = BRIEF * statistics.fmean(gaps)
    long = [-1, *(at for at, ns in enumerate(gaps) if ns > brief)]
    sizes = Counter(after - before for before, after in itertools.pairwise(long))
    [(size, count)] = sizes.most_common(1) or [(1, 0)]
    return size if count > 1 and size * count > MOSTLY * (long[-1] + 1) else 1
