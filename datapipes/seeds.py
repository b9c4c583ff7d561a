"""A seed for each pass of a random pipe: new each epoch, and the same in every worker and rank."""

from __future__ import annotations

import sys
from collections import Counter
from typing import TYPE_CHECKING

from datapipes import arguments
from datapipes.graph import seated
from datapipes.pipe import Pipe
from instrument import loaders, place
from instrument.stage import digest

if TYPE_CHECKING:
    import random

# Passes of unseeded pipes that are built inside a worker, perhaps anew for each item. They count
# by pipeline, as workers must agree on the one that shards, however many inner ones each runs.
_passes_by_place: Counter[tuple[int, object]] = Counter()


class EpochSeeds:
    """Keep one as an attribute of the pipe, where a DataLoader that starts workers finds it."""

    def __init__(self, seed: int | None = None) -> None:
        self.reseed(seed)

    def reseed(self, seed: int | None) -> None:
        self.seed = None if seed is None else arguments.count("seed", seed, least=None)
        self.epoch = 0
        self.counted_by_loader = False
        self._passes_in_worker: Counter[tuple[int, object]] = Counter()

    def next_random(self, pipe: Pipe) -> random.Random:
        """The generator for the pass of `pipe` that begins now."""
        import random

        return random.Random(self._next_seed(pipe))

    def _next_seed(self, pipe: Pipe) -> int:
        worker, rank, stage = place.loader_worker_info(), place.rank(), seated(pipe)
        if worker is None:
            epoch, repeat, self.epoch = self.epoch, 0, self.epoch + 1
        else:
            epoch = self.epoch + loaders.worker_epoch
            if not self.counted_by_loader and place.launch is not None:
                epoch += place.launch.earlier
            own = self.counted_by_loader or self.seed is not None
            passes = self._passes_in_worker if own else _passes_by_place
            repeat = _count(passes, (stage.pipeline, stage.position))

        if self.seed is not None:
            return self.seed if epoch == repeat == 0 else _mix(self.seed, epoch, repeat)
        if rank is not None and rank.total > 1:
            # Ranks share no random state, and asking them would hang if one did not iterate.
            # Nor need their pipelines be alike: only one may have a progress bar.
            return _mix(stage.position, epoch, repeat)
        if worker is not None:
            return _mix(worker.seed - worker.id, stage.shape, epoch, repeat)
        if (torch := sys.modules.get("torch")) is not None:
            return int(torch.empty((), dtype=torch.int64, device="cpu").random_())
        import random

        return random.getrandbits(63)


def _count(passes: Counter[tuple[int, object]], where: object) -> int:
    """Earlier passes in this epoch, so that an epoch cut short leaves the workers in step."""
    if passes and next(iter(passes))[0] != loaders.worker_epoch:
        passes.clear()
    passes[loaders.worker_epoch, where] += 1
    return passes[loaders.worker_epoch, where] - 1


def _mix(*words: object) -> int:
    return int(digest(*words, size=8), 16)
