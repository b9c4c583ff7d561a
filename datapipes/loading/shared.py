"""A pass over streams that stay where they were opened. Their batches come in turn."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from datapipes.loading import seeding, streams
from datapipes.loading.passes import Lasting, Pass, Settings
from datapipes.loading.recipe import Made, Recipe
from datapipes.loading.recording import Steps
from datapipes.loading.serving import Task
from datapipes.loading.streams import Reader, Request
from datapipes.loading.workers import MOST_TASKS, Pool
from instrument.api.context import Setting
from instrument.base.sizes import Why

AHEAD = 3  # batches for each worker


@dataclass
class _Share:
    request: Request
    tasks: collections.deque[int] = field(default_factory=collections.deque)
    reader: Reader | None = None  # in the loop's process
    given: int = 0
    made: Made | None = None  # its next batch, on its way to the device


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
        self._shares: collections.deque[_Share] = collections.deque()
        self._rest: list[Any] = []
        self._random = seeding.Stream(streams.seed_of_worker(request.seed, -1))
        self._numbers: dict[int, int] = {}  # of the batches, by task
        self._sent = 0
        # A stream has one reader until it is seen to ask for its share.
        count = request.epoch.shares if request.epoch else workers if lasting.divides else 1
        if workers:
            most = 1 if lasting.divides is False else workers
            self.pool = self._kept_pool() or Pool(
                recipe, steps.iteration, settings.context, most, self.seed, True, board
            )
        self._open(range(max(1, count)))

    def _open(self, numbers: range) -> None:
        new = [_Share(self._request._replace(share=number)) for number in numbers]
        self._shares += new
        if self.pool is None:
            for share in new:
                share.reader = Reader(self.recipe, share.request, self._board, None)
            return
        self.pool.resize(max(self.pool.size, min(self._workers, numbers.stop)))
        for depth in range(1, self._depth() + 1):
            for share in new:
                self._ask(share, depth)
        self.pool.launch()

    def _depth(self) -> int:
        ahead = (self.settings.prefetch or AHEAD) * (self.pool.size if self.pool else 0)
        return max(1, math.ceil(min(ahead, MOST_TASKS // 2) / max(1, len(self._shares))))

    def _ask(self, share: _Share, depth: int) -> None:
        assert self.pool is not None
        while len(share.tasks) < depth:
            task = Task(self.steps.iteration.epoch, self._sent, share.request, Setting.here())
            share.tasks.append(self.pool.submit(task, share.request.share % self.pool.size))
            self._numbers[share.tasks[-1]], self._sent = self._sent, self._sent + 1

    def take(self) -> Any:
        self.waited_ns, mover, size = 0, self.settings.mover, self.recipe.batch_size or 1
        while self._shares:
            made, is_begun = self._next()
            self._rest += made.rest or ()
            if not made.is_empty:
                batch = made.batch
                break
        else:  # the shares' last samples make whole batches together
            samples, self._rest, is_begun = self._rest[:size], self._rest[size:], False
            if len(samples) < (size if self.recipe.drop_last else 1):
                if self._compare is not None:
                    self._compare(self._given)
                self.close()
                raise StopIteration
            batch = self._random.run(self.recipe.collate_fn, samples)
        self._given += 1
        if self._given == 1:
            self._store_size()
        if self._compare is not None and self._given >= self._due:
            self._due = self._compare(self._given)
        if mover is not None:
            batch = mover.finish(batch, is_begun)
            self._begin_moving()
        return batch

    def _next(self) -> tuple[Made, bool]:
        if self.pool is not None:
            self.pool.collect()
            ready = len(self.pool.replies)
            if not self._is_ready():
                self._await()
            while not self._is_done(self._shares[0]):
                self._shares.rotate(-1)
        share = self._shares[0]
        is_begun = share.made is not None
        self._shares.rotate(-1)
        if share.reader is not None:
            made = self.steps.fetches.make(share.reader, share.request)
        else:
            task = share.tasks[0]
            self.steps.delivered(self._numbers.pop(task), self.waited_ns, ready, self._workers)
            try:
                made, share.made = share.made or self._received(task), None
            except BaseException:
                self._asked_again(share, None)
                raise
            self._asked_again(share, made)
        share.given += 1
        if made.is_empty:
            self._shares.remove(share)
        return made, is_begun

    def _received(self, task: int) -> Made:
        made = self._opened(task)[0]
        if not isinstance(made, Made):
            raise self._raised(made[0], task, made[1])
        return made

    def _asked_again(self, share: _Share, made: Made | None) -> None:
        share.tasks.popleft()
        if made is None or not made.is_empty:
            self._ask(share, self._depth())
        if made is not None and self.lasting.divides is None and self._request.epoch is None:
            self.lasting.divides = not made.is_alone
            if self.lasting.divides:
                self._open(range(1, self._workers))
                self._shares.rotate(-1)

    def _is_done(self, share: _Share) -> bool:
        return self.pool is None or share.tasks[0] not in self.pool.unanswered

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
        self._rest, self._compare = [], None
        super().close()
