"""A pass whose batches any process can make: those of a map-style dataset, or of a pipe's maps."""

from __future__ import annotations

import collections
import math
from dataclasses import dataclass, field
from time import perf_counter, process_time
from typing import Any

from _native.system.errors import pass_on_interrupt
from datapipes.core import failures
from datapipes.loading import fetching
from datapipes.loading.automatic import Automatic
from datapipes.loading.fetching import Fetcher
from datapipes.loading.passes import Lasting, Pass, Settings, Stalled, stalled_text
from datapipes.loading.recipe import Made, Order, Recipe
from datapipes.loading.recording import Steps
from datapipes.loading.safety import Look
from datapipes.loading.samplers import Source
from datapipes.loading.serving import Task
from datapipes.loading.threaded import Threads
from datapipes.loading.workers import MOST_TASKS, Pool
from datapipes.pools import budget
from instrument.api.context import Setting
from instrument.base.sizes import Why

AHEAD_BYTES = 32 << 20  # small batches are made further ahead, which covers bursts
MOST_AHEAD, MOST_PAST_A_SLOW_ONE = 8, 16  # for each worker
WORTH_SPLITTING_S = 0.01


@dataclass
class _Batch:
    number: int
    order: Order
    mark: Any
    error: BaseException | None = None  # of the sampler, in this batch's place
    tasks: list[int] = field(default_factory=list)  # none if the loop's process is to make it
    is_split: bool = False
    made: Made | None = None  # once it is on its way to the device


class IndexedPass(Pass):
    def __init__(
        self,
        recipe: Recipe,
        settings: Settings,
        lasting: Lasting,
        steps: Steps,
        seed: int,
        source: Source,
    ) -> None:
        super().__init__(recipe, settings, lasting, steps, seed)
        recipe.learnt = lasting.learnt
        self._source, self._fetcher = source, Fetcher(recipe)
        self._pending: collections.deque[_Batch] = collections.deque()
        self._allowance = failures.Allowance(settings.skip_limit, steps.stage)
        self._taken = self._given = self._sent = self._bytes = 0
        self._has_ended, self._load = False, 0.0
        self.ledger.mark = source.mark()
        self._room: int | None = None
        self._marks: dict[int, Any] = {}
        self._auto = None
        if settings.workers is None:
            self._auto = Automatic(settings, lasting, self._fetcher, source)
        self.pool = self._kept_pool()
        if settings.workers:  # they have the dataset as it is now, as torch's do
            self._pool_of(settings.workers).launch()

    @property
    def _workers(self) -> int:
        return self._auto.workers if self._auto else self.settings.workers or 0

    def take(self) -> Any:
        while True:
            made = self._next()
            for each in made.skipped:
                self._allowance.spend(each)
            if not made.is_empty:
                return made.batch

    def _next(self) -> Made:
        auto, self.waited_ns = self._auto, 0
        if auto is not None and not self._taken and self.pool is not None and auto.is_stale():
            self._stop_workers()
        if auto is not None and auto.begin_step(self.pool is not None):
            self._stop_workers()
        if not self._pending:
            self._take_indices()
        if not self._pending:
            self.ledger.mark = self._source.mark()
            self._source.note_given(self.ledger.mark)
            self.close()
            raise StopIteration
        if auto is not None and auto.is_studying and self._can_split(self._pending[0]):
            self._probe(self._pending[0], auto)
        self._fill()
        batch, made = self._from_workers() if self._sent else (self._pending.popleft(), None)
        self._given += 1
        self._account_for(batch)
        if batch.error is not None:
            raise batch.error
        self.lasting.batches[made is not None] += 1
        made = made or self._here(batch.order)
        if (mover := self.settings.mover) is not None:
            made = made._replace(batch=mover.finish(made.batch, is_begun=batch.made is not None))
        if (
            auto is not None and auto.end_step(self.waited_ns / 1e9, bool(batch.tasks), self._bytes)
        ) or self._given == 1:
            self._store_size()
        self._fill()
        if mover is not None:
            self._begin_moving()
        return made

    def _account_for(self, batch: _Batch) -> None:
        """Out of order, a mark holds only once all batches before it have been given."""
        self._source.note_given(batch.mark)
        self._marks[batch.number] = batch.mark
        first = self._pending[0].number if self._pending else self._taken
        for number in sorted(self._marks):
            if number < first:
                self.ledger.mark = self._marks.pop(number)
        self.ledger.has_gaps = bool(self._marks)

    def _take_indices(self) -> None:
        if self._has_ended:
            return
        indices = error = None
        try:
            if self._auto is not None and self._taken == 1:
                indices, obstacle = self._source.take_ahead(self.steps)
                self._auto.stay(obstacle)
            else:
                indices = self._source.take(self.steps)
        except StopIteration:
            self._has_ended = True
            return
        except Exception as raised:
            pass_on_interrupt(raised)
            error = raised
        order = Order(0 if error else self._source.seed_of(self.seed, indices), indices)
        self._pending.append(_Batch(self._taken, order, self._source.mark(), error))
        self._taken += 1

    def _here(self, order: Order) -> Made:
        auto, began, cpu = self._auto, perf_counter(), process_time()
        look = auto.look_before_fetch() if auto else None
        made: Made = self.steps.fetches.make(self._fetcher, order)
        self.lasting.learnt = self.recipe.learnt
        if auto is not None:
            auto.fetched(made.batch, look, perf_counter() - began, process_time() - cpu)
        return made

    def _probe(self, batch: _Batch, auto: Automatic) -> None:
        """Makes its first samples here, which show whether workers would pay and be safe."""
        while auto.is_studying and (order := batch.order).indices:
            part = Order(order.seed, order.indices[:1], order.start, is_a_part=True)
            try:
                made = [*(order.made or ()), *self._here_in_part(part)]
            except BaseException:
                self._pending.popleft()  # the loop may go on with the next one
                raise
            batch.order = Order(order.seed, order.indices[1:], order.start + 1, made=made)
        auto.studied(batch.order.made, batch.order.start + len(batch.order.indices))

    def _here_in_part(self, part: Order) -> list[Any]:
        samples: list[Any] = self.steps.fetches.make(self._fetcher, part).batch
        self.lasting.learnt = self.recipe.learnt
        return samples

    def _can_split(self, batch: _Batch) -> bool:
        is_listed = type(batch.order.indices) is list and self.recipe.is_batched
        return is_listed and not (self._fetcher.takes_batches or batch.error)

    def _fill(self, is_waiting: bool = False) -> None:
        if not self._workers:
            return
        if self._taken == 1 and self._auto is not None:
            self._take_indices()  # shows whether the sampler may be read ahead
        if not (workers := self._workers) or (self._has_ended and not self._pending):
            return
        pool, limit = self._pool_of(workers), self._limit(workers, is_waiting)
        if not is_waiting and self._sent > max(limit // 2, 2 * workers):
            limit = 0  # several at once cost less
        while self._sent < limit and (len(pool.unanswered) < MOST_TASKS or not self._sent):
            if is_waiting and self._sent >= workers and len(pool.unanswered) > workers:
                break
            if self._sent == len(self._pending):
                self._take_indices()
                if self._sent == len(self._pending):
                    break
            self._send(self._pending[self._sent], pool)
            self._sent += 1
        pool.launch()
        if self._auto is not None:
            self._auto.after_launch()
        if self._has_ended and self._sent == len(self._pending) and not self.settings.is_persistent:
            # They leave during the last steps.
            pool.resize(min(pool.size, self._auto.fewest_workers if self._auto else 0))

    def _limit(self, workers: int, is_waiting: bool) -> int:
        """How many batches may be under way. Past a slow one, the other workers go on further."""
        if self.settings.prefetch is not None:
            return max(1, workers * self.settings.prefetch)
        usual = min(AHEAD_BYTES // (self._bytes or AHEAD_BYTES), MOST_AHEAD * workers)
        usual = max(workers + 1, min(usual, workers + 1 + self._given))
        if not is_waiting:
            return usual
        if self._room is None:
            self._room = budget.Claim().memory_left()
        return max(
            usual,
            min(self._room // (self._bytes or self._room or 1), MOST_PAST_A_SLOW_ONE * workers),
        )

    def _pool_of(self, workers: int) -> Pool | Threads:
        if self.pool is None:
            most = self._auto.before_fork() if self._auto else workers
            # With state of its own in each worker, which one makes a batch must not be chance.
            is_addressed = not self._auto and bool(
                self.recipe.has_users_init or Look(*self._fetcher.subjects).state.generators
            )
            iteration, context = self.steps.iteration, self.settings.context
            if self.lasting.has_threads:
                self.pool = Threads(self.recipe, iteration)
            else:
                self.pool = Pool(self.recipe, iteration, context, most, self.seed, is_addressed)
        if self.pool.size != workers and not (self._has_ended and self._sent == len(self._pending)):
            self.pool.resize(workers)
        self.patience = self._auto.patience if self._auto else math.inf
        return self.pool

    def _send(self, batch: _Batch, pool: Pool | Threads) -> None:
        if batch.error is not None:
            return
        order, epoch, setting = batch.order, self.steps.iteration.epoch, Setting.here()
        orders = [order]
        is_last = (
            self._load > WORTH_SPLITTING_S and batch.number >= self._source.length - pool.size // 2
        )
        wants_parts = order.made is not None or ((is_last or not batch.number) and pool.size > 1)
        if wants_parts and self._can_split(batch) and not pool.is_addressed:
            count, batch.is_split = len(order.indices), True
            size = max(1, math.ceil(count / min(2 * pool.size, MOST_TASKS // 2)))
            starts = range(0, count, size)
            orders = [
                Order(order.seed, order.indices[at : at + size], order.start + at, True)
                for at in starts
            ]
        try:
            for each in orders:
                task = Task(epoch, batch.number, each, setting)
                batch.tasks.append(pool.submit(task, batch.number % pool.size))
        except Exception as error:  # what cannot be pickled is worked on here
            pass_on_interrupt(error)
            batch.is_split, batch.tasks = False, []

    def _is_done(self, batch: _Batch) -> bool:
        return self.pool is None or self.pool.unanswered.isdisjoint(batch.tasks)

    def _is_ready(self) -> bool:
        if self.settings.in_order:
            return self._is_done(self._pending[0])
        return any(self._is_done(self._pending[at]) for at in range(self._sent))

    def _due_tasks(self) -> list[int]:
        return self._pending[0].tasks

    def _while_waiting(self) -> None:
        self._fill(is_waiting=True)

    def _from_workers(self) -> tuple[_Batch, Made | None]:
        """None if the loop's process is to make it."""
        pool = self.pool
        assert pool is not None
        if not self._is_done(self._pending[0]):
            pool.collect()
        ready = len(pool.replies)
        try:
            if not self._is_ready():
                self._await()
        except Stalled:
            self._stay(stalled_text(self.patience), at_once=True)
            return self._pending.popleft(), None
        at = next(at for at in range(self._sent) if self._is_done(self._pending[at]))
        batch = self._pending[at]
        self.steps.delivered(batch.number, self.waited_ns, ready, self._workers)
        try:
            return batch, batch.made or self._assembled(batch, pool)
        finally:
            del self._pending[at]
            self._sent = max(0, self._sent - 1)

    def _assembled(self, batch: _Batch, pool: Pool | Threads) -> Made | None:
        if not batch.tasks:
            return None
        replies = [pool.replies[task] for task in batch.tasks]
        seconds, cpu = sum(each.seconds for each in replies), sum(each.cpu for each in replies)
        opened = [self._opened(task) for task in batch.tasks]
        self._load, self._bytes = seconds, sum(size for _, size in opened)
        if self._auto is not None:
            self._auto.worked(seconds, cpu)
        samples = list(batch.order.made or ())
        for task, (made, _) in zip(batch.tasks, opened, strict=True):
            if not isinstance(made, Made):
                return self._after_failure(batch, self._raised(made[0], task, made[1]), made[1])
            if made.obstacle is not None:
                self._stay(made.obstacle)
                return None
            if not batch.is_split:
                return made
            samples += made.batch
        rest = Order(batch.order.seed, [], len(samples), made=samples)
        return self.steps.fetches.make(self._fetcher, rest)  # type: ignore[no-any-return]

    def _after_failure(self, batch: _Batch, error: BaseException, position: int) -> Made | None:
        if self._auto is not None:  # the program may never have run in a worker
            made = self._here(batch.order)
            self._stay(f"a batch that loads here raised {type(error).__name__} in a worker")
            return made
        if batch.is_split and position < 0:  # samples need not pickle, as long as batches do
            return None
        raise error

    def _begin_moving(self) -> None:
        """The next batch goes to the device while the step runs."""
        if self._sent and self.pool is not None and (mover := self.settings.mover) is not None:
            self.pool.collect()
            batch = self._pending[0]
            if (
                len(batch.tasks) == 1
                and not (batch.is_split or batch.made)
                and self._is_done(batch)
            ):
                reply = self.pool.replies[batch.tasks[0]]
                if reply.is_whole and (made := self._assembled(batch, self.pool)) is not None:
                    batch.made = made._replace(batch=mover.begin(made.batch))

    def _sample_of(self, task: int, position: int | None) -> str:
        batch = next((each for each in self._pending if task in each.tasks), None)
        if batch is None:
            return "a batch that is no longer wanted"
        order = batch.order
        indices = list(order.indices) if self.recipe.is_batched else [order.indices]
        if position is not None and 0 <= position - order.start < len(indices):
            key = failures.key_of(indices[position - order.start])
            return f"sample {key or f'number {position}'} of batch {batch.number}"
        keys = ", ".join(filter(None, map(failures.key_of, indices[: fetching.MOST_THREADS])))
        return f"batch {batch.number}{f', with the samples {keys}' if keys else ''}"

    def _stay(self, obstacle: str, at_once: bool = False) -> None:
        assert self._auto is not None
        self._auto.stay(obstacle)
        self._stop_workers(at_once)

    def _stop_workers(self, at_once: bool = False) -> None:
        """What they were asked for is made here."""
        pool, self.pool, self._sent = self.pool, None, 0
        for batch in self._pending:
            batch.tasks, batch.is_split, batch.made = [], False, None
        if pool is not None:
            self.steps.stop(lambda: pool.close(at_once))

    def _store_size(self) -> None:
        """For the report, which models the way in which most batches were made."""
        auto, counts = self._auto, self.lasting.batches
        workers, why = (
            (auto.usual_workers(counts), auto.why) if auto else (self._workers, Why.GIVEN)
        )
        buffer = self._limit(workers, False) if workers else 0
        self.steps.sized(workers, buffer, why, self.lasting.obstacle, self.lasting.has_threads)

    def rest(self) -> int | None:
        length = self._taken if self._has_ended else self._source.length
        return None if length == math.inf else round(length) - self._given

    def close(self) -> None:
        if self._given:
            self._store_size()
        self._pending.clear()
        self._has_ended, self._sent, self._given = True, 0, 0
        self._source = Source()
        self._fetcher.close()
        if self._auto is not None:
            self._auto.close()
        super().close()
