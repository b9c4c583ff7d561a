"""Notices a pass that was broken off before a longer one, as when one rank looks at a batch.

Each pass is an epoch, so that rank then shuffles otherwise than the rest. Ranks cannot ask each
other, as one that does not iterate would never answer.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterable
from typing import Any

from datapipes.epoch import ranks
from datapipes.epoch.seeds import SeedCounter
from datapipes.resuming.upstream import Upstream


class Steps:
    """The length of one pass, as its consumer sees it."""

    def __init__(self, upstream: Upstream) -> None:
        self.seeds = [each.seeds for each in upstream.counters if type(each) is SeedCounter]
        self.matters = upstream.shards_at_random or ranks.divided_elsewhere.get()
        self.count, self.begun, self.ended = 0, False, False
        self.earlier: int | None = None
        self.epochs: dict[Any, int] = {}

    def catch_up(self, counts: Iterable[tuple[Any, Any]]) -> None:
        """A stage that the last pass did not reach moves on, as on ranks that got further."""
        for counter, count in counts if self.matters else ():
            if type(counter) is SeedCounter:
                seeds, earlier = counter.seeds, counter.seeds.last_pass
                if earlier is not None and earlier.epochs.get(seeds) == seeds.epoch:
                    seeds.epoch = count[0] = seeds.epoch + 1
                self.epochs[seeds] = count[0]

    def begin(self) -> None:
        self.begun = True
        earlier = [each.last_pass for each in self.seeds if each.last_pass is not None]
        if self.matters:
            self.earlier = next((each.count for each in earlier if not each.ended), None)
        for each in self.seeds:
            each.last_pass = self

    def forget(self) -> None:
        """A resumed pass is as long as what was left of it."""
        for each in self.seeds:
            each.last_pass = None
        self.begun, self.earlier = True, None

    def __call__(self, ended: bool) -> None:
        if not self.begun:
            self.begin()
        self.count += not ended
        self.ended = ended
        if self.earlier is not None and self.count > self.earlier * (1 if ended else 2):
            steps, self.earlier = self.earlier, None
            warnings.warn(
                f"this rank broke off its last pass after {steps} step{'s' * (steps != 1)}, and "
                "that counts as an epoch. Unless every rank did so, their shuffles now differ, and "
                "samples are lost and repeated. Call pipe.set_epoch(epoch) before each epoch.",
                stacklevel=2,
            )


class LoaderSteps:
    """Stands in for the `_next_data` of a DataLoader's iterator that has workers."""

    def __init__(self, iterator: Any, upstream: Upstream) -> None:
        self.iterator, self.upstream = weakref.ref(iterator), upstream
        self.new_epoch()
        if getattr(iterator, "_num_yielded", 0):
            self.steps.forget()

    def new_epoch(self) -> None:
        self.steps = Steps(self.upstream)
        self.steps.begin()

    def __call__(self) -> Any:
        iterator: Any = self.iterator()
        try:
            batch = type(iterator)._next_data(iterator)
        except StopIteration:
            self.steps(True)
            raise
        self.steps(False)
        return batch
