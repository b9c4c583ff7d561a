"""A pass over streams that stay where they were opened. Their batches come in turn."""

from __future__ import annotations

import collections
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from datapipes.loading import seeding
from datapipes.loading.passes import Lasting, Pass, Settings
from datapipes.loading.pieces import Piece
from datapipes.loading.recipe import Made, Recipe
from datapipes.loading.recording import Steps
from datapipes.loading.replaying import Replay
from datapipes.loading.serving import Task
from datapipes.loading.streams import Request, reader_for
from datapipes.loading.workers import MOST_TASKS, Pool
from instrument.api.context import Setting
from instrument.base.sizes import Why

AHEAD = 3  # batches for each worker
MOST_ASKED = MOST_TASKS // 2
_key = operator.attrgetter("key")


@dataclass(eq=False)
class _Share:
    request: Request
    piece: Piece | None  # without what has been given
    tasks: collections.deque[int] = field(default_factory=collections.deque)
    reader: Any = None  # in the loop's process
    given: int = 0
    made: Made | None = None  # its next batch, on its way to the device
    rest: list[Any] = field(default_factory=list)  # its last samples, which fill no batch


def _turn(share: _Share) -> Any:
    return share.piece.turn if share.piece else (share.given, share.request.share)


class SharedPass(Pass):
    """`compare` is called after some steps, and says after which to call it again."""

    def __init__(
        self,
        recipe: Recipe,
        settings: Settings,
        lasting: Lasting,
        steps: Steps,
        request: Request,
        workers: int,
        board: Any,
        compare: Callable[[int], int] | None,
    ) -> None:
        super().__init__(recipe, settings, lasting, steps, request.seed)
        self._request, self._workers, self._board = request, workers, board
        self._compare, self._due, self._given = compare, 1, 0
        self._shares: list[_Share] = []  # in the order of their turns
        self._ended: list[_Share] = []
        self._numbers: dict[int, int] = {}  # of the batches, by task
        self._sent, self._is_a_stream = 0, recipe.head is None
        self._replay = Replay(self.ledger, workers) if self._is_a_stream else None
        if workers:
            most = 1 if lasting.divides is False else workers
            self.pool = self._kept_pool() or Pool(
                recipe, steps.iteration, settings.context, most, self.seed, True, board
            )
        # A stream has one reader until it is seen to ask for its share.
        streams = [None] * (max(1, workers) if lasting.divides else 1)
        self._open(0, streams if self._is_a_stream else sorted(self.ledger.mark, key=_key))

    def _open(self, first: int, pieces: Sequence[Piece | None]) -> None:
        for number, piece in enumerate(pieces, first):
            self._shares.append(_Share(self._request._replace(share=number, piece=piece), piece))
        self._shares.sort(key=_turn)
        if self.pool is None:
            for share in self._shares:
                share.reader = reader_for(self.recipe, share.request, self._board, None)
            return
        self.pool.resize(
            max(self.pool.size, min(self._workers, self.pool.most, first + len(pieces)))
        )
        for depth in range(1, self._depth() + 1):
            for share in self._shares[:MOST_ASKED]:
                self._ask(share, depth)
        self.pool.launch()

    def _depth(self) -> int:
        ahead = (self.settings.prefetch or AHEAD) * (self.pool.size if self.pool else 0)
        return max(1, math.ceil(min(ahead, MOST_ASKED) / max(1, len(self._shares))))

    def _ask(self, share: _Share, depth: int) -> None:
        assert self.pool is not None
        while len(share.tasks) < depth:
            task = Task(self.steps.iteration.epoch, self._sent, share.request, Setting.here())
            share.tasks.append(self.pool.submit(task, share.request.share % self.pool.size))
            self._numbers[share.tasks[-1]], self._sent = self._sent, self._sent + 1
            share.request = share.request._replace(piece=None)

    def take(self) -> Any:
        self.waited_ns, mover = 0, self.settings.mover
        if self._replay is None:
            batch, is_begun = self._batch()
            left = (each.piece for each in self._shares + self._ended)
            self.ledger.mark = tuple(left)
        else:
            batch, is_begun = self._replay.take(self._batch, self.lasting)
            self.ledger.has_gaps = not self.settings.in_order and self.ledger.mark["readers"] > 1
        self._given += 1
        if self._given == 1:
            self._store_size()
        if self._compare is not None and self._given >= self._due:
            self._due = self._compare(self._given)
        if mover is not None:
            batch = mover.finish(batch, is_begun)
            self._begin_moving()
        return batch

    def _batch(self) -> tuple[Any, bool]:
        while self._shares:
            made, is_begun = self._next()
            if not made.is_empty:
                return made.batch, is_begun
        # The pieces' last samples make whole batches together.
        samples, size = list[Any](), self.recipe.batch_size or 1
        self._ended.sort(key=lambda each: each.request.share)
        while self._ended and len(samples) < size:
            share, count = self._ended[0], size - len(samples)
            assert share.piece is not None
            samples, share.rest = samples + share.rest[:count], share.rest[count:]
            share.piece = share.piece._replace(skip=share.piece.skip + count)
            del self._ended[: not share.rest]
        if len(samples) < (size if self.recipe.drop_last else 1):
            if self._compare is not None:
                self._compare(self._given)
            self.ledger.mark = self.ledger.mark if self._is_a_stream else ()
            self.close()
            raise StopIteration
        seed = hash((self.seed, self.ledger.steps))
        return seeding.seeded(seed, self.recipe.collate_fn, samples), False

    def _next(self) -> tuple[Made, bool]:
        share = self._shares[0]
        if self.pool is not None:
            self.pool.collect()
            ready = len(self.pool.replies)
            if not self._is_ready():
                self._await()
            share = next(filter(self._is_done, self._shares))
        is_begun, made = share.made is not None, None
        try:
            if share.reader is not None:
                made = self.steps.fetches.make(share.reader, share.request)
            else:
                task = share.tasks[0]
                self.steps.delivered(self._numbers.pop(task), self.waited_ns, ready, self._workers)
                made, share.made = share.made or self._received(task), None
        finally:
            self._account_for(share, made)
        return made, is_begun

    def _account_for(self, share: _Share, made: Made | None) -> None:
        """`made` is None after an error."""
        share.given += 1
        if made is not None and made.is_empty:
            self._shares.remove(share)
            share.rest = made.rest or []
            self._ended += [share] * bool(share.rest)
        elif made is not None and (piece := share.piece) is not None:
            snapshot = made.snapshot or piece.snapshot
            share.piece = piece._replace(position=made.position, snapshot=snapshot, skip=0)
        self._shares.sort(key=_turn)
        if self.pool is None:
            return
        share.tasks.popleft()
        if made is not None and self.lasting.divides is None and self._is_a_stream:
            self.lasting.divides = not made.is_alone
            if self.lasting.divides:
                self._open(1, [None] * (self._workers - 1))
        depth = self._depth()
        for each in self._shares[:MOST_ASKED]:
            self._ask(each, depth)

    def _received(self, task: int) -> Made:
        made = self._opened(task)[0]
        if not isinstance(made, Made):
            raise self._raised(made[0], task, made[1])
        return made

    def _is_done(self, share: _Share) -> bool:
        return self.pool is None or bool(share.tasks and share.tasks[0] not in self.pool.unanswered)

    def _is_ready(self) -> bool:
        if self.settings.in_order:
            return self._is_done(self._shares[0])
        return any(map(self._is_done, self._shares))

    def _due_tasks(self) -> list[int]:
        return list(self._shares[0].tasks)

    def _begin_moving(self) -> None:
        if self.pool is not None and self._shares and (mover := self.settings.mover) is not None:
            share = self._shares[0]
            reply = self.pool.replies.get(share.tasks[0])
            if reply is not None and reply.is_whole:
                made = self._received(share.tasks[0])
                share.made = made._replace(batch=mover.begin(made.batch))

    def _sample_of(self, task: int, position: int | None) -> str:
        share = next((each for each in self._shares if task in each.tasks), None)
        if share is None:
            return "a batch that is no longer wanted"
        size, number = self.recipe.batch_size or 1, share.given + share.tasks.index(task)
        items = (
            f"items {number * size} to {(number + 1) * size - 1}" if size > 1 else f"item {number}"
        )
        return f"{items} of share {share.request.share}"

    def _store_size(self) -> None:
        workers = self.pool.size if self.pool else 0
        why = Why.GIVEN if self.settings.workers is not None else Why.SHARES
        if self.settings.workers is None and not workers:
            why = Why.UNSAFE
        elif self.lasting.divides is False and self._workers > 1:
            why = Why.ONE_STREAM
        buffer = self._depth() * len(self._shares) * bool(workers)
        self.steps.sized(workers, buffer, why, self.lasting.obstacle)

    def close(self) -> None:
        self._shares.clear()
        self._ended, self._compare = [], None
        super().close()
