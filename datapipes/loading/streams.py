"""Makes the batches of an iterable dataset, or of a piece of a pipe, in any process."""

from __future__ import annotations

import functools
from collections.abc import Callable
from itertools import repeat
from typing import Any, NamedTuple

from _native.stages.stage import enclosing
from datapipes.epoch import jobs
from datapipes.epoch.seeds import mix
from datapipes.loading import seeding
from datapipes.loading.cursors import Cursor
from datapipes.loading.pieces import Piece
from datapipes.loading.recipe import Made, Recipe
from instrument.base.topology import Share


class Request(NamedTuple):
    """For the next batch of a share. Only the first request has the piece."""

    share: int
    seed: int
    piece: Piece | None = None  # None for a stream that is not divided by us
    serial: int = 0  # of the epoch, among those of the same workers
    begin: Callable[[], None] | None = None  # tells a worker's pipes of a new epoch


class Reader:
    """One share. Its first five attributes are those of torch's fetchers."""

    def __init__(self, recipe: Recipe, request: Request, worker: Share | None) -> None:
        self.dataset, self.collate_fn = recipe.dataset, recipe.collate_fn
        self.auto_collation, self.ended = recipe.is_batched, False
        self._recipe, self._random = recipe, None
        if worker is None:
            self._random = seeding.Stream(seed_of_worker(request.seed, 0))
        elif worker.total == 1 or not recipe.has_users_init:
            seeding.seed_all(seed_of_worker(request.seed, worker.number))
        self.dataset_iter = self._run(functools.partial(iter, self.dataset))

    def _run(self, function: Callable[[], Any]) -> Any:
        token = enclosing.set(None)  # its epochs are its own, even within a pipeline
        try:
            with jobs.assuming(in_loader=True):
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
            if self._recipe.drop_last or not samples:
                return Made(is_empty=True)
        return Made(self.collate_fn(samples if self.auto_collation else samples[0]))


class PieceReader:
    def __init__(self, recipe: Recipe, request: Request, board: Any) -> None:
        assert request.piece is not None and recipe.manner is not None
        self.dataset, self.collate_fn = recipe.dataset, recipe.collate_fn
        self.auto_collation, self.ended = recipe.is_batched, False
        self._recipe, self._piece = recipe, request.piece
        cursor = Cursor(recipe.head, request.piece._replace(skip=0), recipe.manner)
        cursor.whole.board = None if request.share else board  # the first stands for its rank
        if cursor.whole.board is not None:
            board.begin(0, request.serial)
        self.dataset_iter = cursor.open()

    def make(self, request: Request) -> Made:
        if self.ended:
            return Made(is_empty=True)
        size, piece = self._recipe.batch_size or 1, self._piece
        items = self.dataset_iter.take(piece.skip + size)  # those before have drawn numbers too
        self.ended = len(items) < piece.skip + size
        if not self.ended:
            self._piece = self.dataset_iter.mark()
        with jobs.assuming(**piece.job._asdict()):
            seed = hash((piece.seed, piece.position, piece.low, 0))
            made: Made = seeding.seeded(seed, self._finished, items, piece.skip)
        snapshot = self._piece.snapshot
        return made._replace(
            position=self._piece.position, snapshot=None if snapshot is piece.snapshot else snapshot
        )

    def _finished(self, items: list[Any], skip: int) -> Made:
        assert self._recipe.step is not None
        samples = [self._recipe.step(each) for each in items][skip:]
        if self.ended:
            return Made(is_empty=True, rest=samples)
        return Made(self.collate_fn(samples if self.auto_collation else samples[0]))


def reader_for(
    recipe: Recipe, request: Request, board: Any, worker: Share | None
) -> Reader | PieceReader:
    if request.piece is None:
        return Reader(recipe, request, worker)
    return PieceReader(recipe, request, board)


def seed_of_worker(seed: int, worker: int) -> int:
    return mix(seed, worker)
