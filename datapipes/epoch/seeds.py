"""A seed for each pass of a random pipe: new each epoch, and the same in every worker and rank."""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from datapipes import epochs
from datapipes.core import arguments
from datapipes.core.graph import registered
from datapipes.core.pipe import Pipe, PipeStage
from datapipes.epoch import ranks
from instrument.base import topology
from instrument.stage import digest

if TYPE_CHECKING:
    import random

# Passes of unseeded pipes that are built inside a worker, perhaps anew for each item. They count
# by pipeline, as workers must agree on the one that shards, however many inner ones each runs.
_passes_by_place: Counter[tuple[int, object]] = Counter()
# True where a library calls `set_epoch` with a count that stands still after a broken-off pass.
counting_on: ContextVar[bool] = ContextVar("counting_on", default=False)


class EpochSeeds:
    """Keep one as an attribute of the pipe, where a DataLoader that starts workers finds it."""

    was_set = False  # by `set_epoch`, of which running workers have not heard yet
    last_pass: Any = None  # see `datapipes.peeks`
    # The seeds that came from a global generator, from the epoch `first_drawn` on.
    drawn: Any = ()
    first_drawn = 0
    _to_draw_again: dict[int, int] | None = None

    def __init__(self, seed: int | None = None) -> None:
        self.reseed(seed)

    def reseed(self, seed: int | None) -> None:
        self.seed = None if seed is None else arguments.count("seed", seed, least=None)
        self.epoch, self.last_pass = 0, None
        self.counted_by_loader = False
        self._passes_in_worker: Counter[tuple[int, object]] = Counter()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "last_pass"}

    def next_random(self, pipe: Pipe) -> random.Random:
        """The generator for the pass of `pipe` that begins now."""
        import random

        return random.Random(self.next_seed(pipe))

    def next_seed(self, pipe: Pipe) -> int:
        stage, worker = registered(pipe), topology.loader_worker_info()
        counter = SeedCounter(self, stage)
        epoch, repeat = counter.read()
        counter.restore([epoch + 1, 0] if worker is None else [epoch, repeat + 1])
        if self.seed is not None:
            return self.seed if epoch == repeat == 0 else _mix(self.seed, epoch, repeat)
        if ranks.are_several():
            # Ranks share no random state, and asking them would hang if one did not iterate.
            # Nor need their pipelines be alike: only one may have a progress bar.
            return _mix(stage.position, epoch, repeat)
        if worker is not None:
            return _mix(epochs.base_seed(), stage.shape, epoch, repeat)
        seed = self._to_draw_again.pop(epoch, None) if self._to_draw_again else None
        if epoch != self.first_drawn + len(self.drawn) or not self.drawn:
            from array import array

            self.drawn, self.first_drawn = array("q"), epoch
        self.drawn.append(_from_a_global_generator() if seed is None else seed)
        return int(self.drawn[-1])


def _from_a_global_generator() -> int:
    if (torch := sys.modules.get("torch")) is not None:
        return int(torch.empty((), dtype=torch.int64, device="cpu").random_())
    import random

    return random.getrandbits(63)


class SeedCounter:
    """Which seed a pipe draws next: the epoch, and in a worker its earlier passes in that epoch.

    Those count apart, so that an epoch cut short leaves the workers in step.
    """

    def __init__(self, seeds: EpochSeeds, stage: PipeStage) -> None:
        self.seeds, self._stage = seeds, weakref.proxy(stage)  # which holds this

    def read(self) -> list[int]:
        if topology.loader_worker_info() is None:
            return [self.seeds.epoch, 0]
        passes, key = self._passes()
        return [self.seeds.epoch + self._offset(), passes[key]]

    def restore(self, value: Any) -> None:
        if topology.loader_worker_info() is None:
            self.seeds.epoch = value[0]
            return
        passes, key = self._passes()
        self.seeds.epoch, passes[key] = value[0] - self._offset(), value[1]

    def drawn_since(self, value: Any) -> list[list[int]]:
        seeds = self.seeds
        first = max(value[0], seeds.first_drawn)
        found = dict(enumerate(seeds.drawn[first - seeds.first_drawn :], first))
        return [list(pair) for pair in (found | (seeds._to_draw_again or {})).items()]

    def draw_again(self, drawn: list[list[int]]) -> None:
        self.seeds._to_draw_again, self.seeds.drawn = {each[0]: each[1] for each in drawn}, ()

    def _offset(self) -> int:
        earlier = 0 if self.seeds.counted_by_loader else epochs.before_this_worker()
        return epochs.in_this_worker + earlier

    def _passes(self) -> tuple[Counter[tuple[int, object]], tuple[int, object]]:
        own = self.seeds.counted_by_loader or self.seeds.seed is not None
        passes = self.seeds._passes_in_worker if own else _passes_by_place
        if passes and next(iter(passes))[0] != epochs.in_this_worker:
            passes.clear()
        where = None if own else (self._stage.pipeline, self._stage.position)
        return passes, (epochs.in_this_worker, where)


def _mix(*words: object) -> int:
    return int(digest(*words, size=8), 16)
