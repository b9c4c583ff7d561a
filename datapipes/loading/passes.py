"""What both kinds of pass do with their workers' replies."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from time import monotonic, perf_counter_ns
from typing import Any

from datapipes.core.remote_errors import Failure
from datapipes.loading.devices import Mover
from datapipes.loading.ledgers import Ledger
from datapipes.loading.pacing import Pace
from datapipes.loading.recipe import Learnt, Made, Recipe
from datapipes.loading.recording import Steps
from datapipes.loading.threaded import Threads
from datapipes.loading.workers import Died, Pool
from datapipes.pools.children import WorkerDied
from instrument.base.text import duration


@dataclass
class Lasting:
    """What a loader keeps from one pass to the next."""

    epochs: int = 0
    number: int = 0  # the same for seeds, which `set_epoch` moves
    seed: int | None = None  # the latest that was drawn
    pace: Pace | None = None
    learnt: Learnt | None = None
    obstacle: str | None = None  # why it stays in the loop's process
    has_threads: bool = False  # in place of processes
    pool: Pool | None = None  # of persistent workers
    forked_from: Any = None  # the dataset as they have it
    ledger: Ledger = field(default_factory=Ledger)
    divides: bool | None = None  # whether a stream divides itself among workers
    batches: dict[bool, int] = field(default_factory=lambda: {False: 0, True: 0})  # by workers?

    def count_an_epoch(self) -> None:
        self.epochs, self.number = self.epochs + 1, self.number + 1

    def drop_workers(self) -> None:
        pool, self.pool = self.pool, None
        if pool is not None:
            pool.close()


@dataclass
class Settings:
    workers: int | None  # None for "auto"
    prefetch: int | None
    is_persistent: bool
    in_order: bool
    timeout: float
    context: Any
    skip_limit: int
    mover: Mover | None


class Stalled(Exception):
    """No worker has ever answered."""


class Pass:
    """Its `take` gives the next batch."""

    pool: Pool | Threads | None = None
    patience = math.inf  # for the first answer of any worker

    def __init__(
        self, recipe: Recipe, settings: Settings, lasting: Lasting, steps: Steps, seed: int
    ) -> None:
        self.recipe, self.settings, self.lasting = recipe, settings, lasting
        self.steps, self.seed, self.ledger = steps, seed, lasting.ledger
        self.waited_ns = 0  # in this step

    def take(self) -> Any:
        raise NotImplementedError

    def rest(self) -> int | None:
        """How many batches are still to come, if that is known."""
        return None

    def _is_ready(self) -> bool:
        raise NotImplementedError

    def _due_tasks(self) -> list[int]:
        raise NotImplementedError

    def _while_waiting(self) -> None:
        pass

    def _sample_of(self, task: int, position: int | None) -> str:
        raise NotImplementedError

    def _await(self) -> None:
        pool, began = self.pool, perf_counter_ns()
        assert pool is not None
        timeout, since = self.settings.timeout or math.inf, monotonic()
        try:
            while not self._is_ready():
                waited = monotonic() - since
                if waited > timeout:
                    raise self._timed_out(pool)
                if waited > self.patience and not pool.has_answered:
                    raise Stalled
                self._while_waiting()
                pool.collect(max(1e-3, timeout - waited))
        except Died as death:
            where = f" at {self._sample_of(death.task, death.position)}" * (death.task >= 0)
            self._give_up()
            raise WorkerDied(f"DataLoader {death.text}{where}: it exited unexpectedly") from None
        finally:
            self.waited_ns += perf_counter_ns() - began

    def _timed_out(self, pool: Pool | Threads) -> RuntimeError:
        tasks = [each for each in self._due_tasks() if each in pool.unanswered]
        sample = self._sample_of(tasks[0], pool.position_in(tasks[0]))
        self._give_up()
        return RuntimeError(
            f"DataLoader timed out after {self.settings.timeout} seconds, at {sample}"
        )

    def _opened(self, task: int) -> tuple[Made | tuple[Failure, int], int]:
        assert self.pool is not None
        return self.steps.received(self.pool.replies.pop(task).open)

    def _raised(self, failure: Failure, task: int, position: int) -> BaseException:
        note = f"in a DataLoader worker, at {self._sample_of(task, position)}"
        getattr(failure.error, "add_note", str)(note)  # Python 3.10 has no notes
        return failure.error

    def _give_up(self) -> None:
        """After an error that leaves the workers of no use. The pass ends."""
        if self.pool is not None:
            self.pool.close(at_once=True)
        self.close()

    def close(self) -> None:
        pool, self.pool = self.pool, None
        if pool is None or pool.is_closed:
            return
        if self.settings.is_persistent and isinstance(pool, Pool):
            pool.turn_to(-1)
            self.lasting.pool = pool
        else:
            self.steps.stop(pool.close)

    def _kept_pool(self) -> Pool | None:
        pool, self.lasting.pool = self.lasting.pool, None
        if pool is not None:
            pool.turn_to(self.steps.iteration.epoch)
        return pool


def stalled_text(patience: float) -> str:
    return f"forked workers gave no batch within {duration(patience * 1e9)}"
