"""Makes the batches of an iterable dataset, or of some shares of a pipe, in any process."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from itertools import repeat
from typing import Any, NamedTuple

from _native.stages.stage import enclosing
from datapipes.epoch import jobs, opening
from datapipes.epoch.jobs import Job
from datapipes.epoch.seeds import mix
from datapipes.epoch.upstream import upstream_of
from datapipes.epoch.value import Epoch
from datapipes.loading import seeding
from datapipes.loading.recipe import Made, Recipe
from datapipes.resuming.place import Place
from instrument.base.topology import Share


class SharedEpoch(NamedTuple):
    """An `Epoch` that the loop's process has opened, from which any process runs any share."""

    job: Job
    state: dict[str, Any]
    seed: int
    shares: int
    serial: int  # among the epochs of the same workers

    def job_of(self, share: int) -> Job:
        return self.job._replace(worker=Share(share, self.shares), in_worker=True, in_loader=True)

    def open(self, pipe: Any, share: int, board: Any) -> Iterator[Any]:
        epoch = Epoch(self.job_of(share), 0, 0, {}).as_in(self.state, upstream_of(pipe).random)
        whole, place = opening.WholePass(pipe), Place()
        whole.seed, place.is_root = self.seed, True
        whole.prepare(pipe, epoch)
        whole.board = None if share else board  # the first share stands for its rank
        if whole.board is not None:
            board.begin(0, self.serial)
        return pipe._begin_again(place.within(epoch, whole), True)  # type: ignore[no-any-return]


class Request(NamedTuple):
    """For the next batch of a share."""

    share: int
    seed: int
    epoch: SharedEpoch | None = None  # None for a stream that is not divided by us
    begin: Callable[[], None] | None = None  # tells a worker's pipes of a new epoch


class Reader:
    """One share. Its first five attributes are those of torch's fetchers."""

    def __init__(self, recipe: Recipe, request: Request, board: Any, worker: Share | None) -> None:
        self.dataset, self.collate_fn = recipe.dataset, recipe.collate_fn
        self.auto_collation, self.ended = recipe.is_batched, False
        self._recipe, self._epoch = recipe, request.epoch
        self._fields: dict[str, Any] = {"in_loader": True}
        self._random: seeding.Stream | None = None
        begin: Callable[[], Iterator[Any]] = functools.partial(iter, self.dataset)
        if (epoch := request.epoch) is not None:
            self._fields = epoch.job_of(request.share)._asdict()
            self._random = seeding.Stream(mix(request.seed, request.share, epoch.job.rank.number))
            begin = functools.partial(epoch.open, self.dataset, request.share, board)
        elif worker is None:
            self._random = seeding.Stream(seed_of_worker(request.seed, 0))
        elif worker.total == 1 or not recipe.has_users_init:
            seeding.seed_all(seed_of_worker(request.seed, worker.number))
        self.dataset_iter = self._run(begin)

    def _run(self, function: Callable[[], Any]) -> Any:
        token = enclosing.set(None)  # its epochs are its own, even within a pipeline
        try:
            with jobs.assuming(**self._fields):
                return function() if self._random is None else self._random.run(function)
        finally:
            enclosing.reset(token)

    def make(self, request: Request) -> Made:
        return Made(is_empty=True) if self.ended else self._run(self._batch)

    def _batch(self) -> Made:
        size = self._recipe.batch_size or 1
        samples = list(map(next, repeat(self.dataset_iter, size)))  # `iter()` may start it again
        if len(samples) < size:
            self.ended = True
            if self._epoch is not None or self._recipe.drop_last or not samples:
                return Made(is_empty=True, rest=samples if self._epoch else None)
        return Made(self.collate_fn(samples if self.auto_collation else samples[0]))


def seed_of_worker(seed: int, worker: int) -> int:
    return mix(seed, worker)
