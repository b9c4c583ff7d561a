"""A loader's spans. It is the same kind of stage as torch's, and gets the same checks."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from _native.stages import running, tallies
from _native.stages.proxies import call, call_next
from _native.system.clock import now_ns
from instrument.adapters import stages
from instrument.adapters.dataloader import workers, wrong_data
from instrument.adapters.dataloader.first_batches import TIMED, FirstBatches
from instrument.adapters.dataloader.iterations import Iteration
from instrument.base.sizes import SIZING, STAYS, Why
from instrument.stage import Stage

T = TypeVar("T")


class Fetches:
    """Those of one process in one epoch."""

    def __init__(self, stage: Stage, in_a_worker: bool) -> None:
        self._stage, self._in_a_worker = stage, in_a_worker
        self._passes: dict[int, workers.Pass] = {}

    def make(self, fetcher: Any, order: Any) -> Any:
        if running.running_stage() is None:
            return fetcher.make(order)
        if (timed := self._passes.get(id(fetcher))) is None:
            data = sys.modules.get("torch.utils.data")
            timed = workers.begin_pass(data, fetcher, self._stage, self._in_a_worker)
            self._passes[id(fetcher)] = timed
        if getattr(order, "is_a_part", False):
            return timed.interception.run(fetcher.make, order)
        return timed.fetch(type(fetcher).make, order, fetcher)


class Steps:
    """The loop's side of one epoch."""

    def __init__(self, iteration: Iteration, firsts: FirstBatches) -> None:
        self.iteration, self.stage, self._firsts = iteration, iteration.stage, firsts
        self.fetches = Fetches(self.stage, in_a_worker=False)
        self.taken = 0

    def step(self, take: Callable[[Any], T], source: Any) -> T:
        self.stage.calls = self.taken
        asked_at = self._firsts.count < TIMED and running.is_recording() and now_ns()
        batch = call_next(self.stage, take, source)
        if asked_at:
            try:
                self._firsts.add(self.stage, batch, asked_at, not self.taken)
            except Exception as error:
                stages.step_aside(batch, error)
        self.taken += 1
        return batch

    def indices(self, take: Callable[[Any], T], source: Any) -> T:
        if (outer := running.running_stage()) is None:
            return take(source)
        indices = None
        try:
            indices = call_next(self.iteration.sampler, take, source)
            return indices
        finally:
            wrong_data.took_indices(self.iteration, indices, outer is self.stage)

    @property
    def meeting(self) -> Stage:
        return self.stage.register_part("ranks", "DataLoader ranks")

    def received(self, unpack: Callable[..., T], *args: Any) -> T:
        return call(self.stage.register_part("receive", "DataLoader receive"), unpack, args)

    def delivered(self, number: int, waited_ns: int, ready: int, workers: int) -> None:
        if running.running_stage() is self.stage:
            if self.taken < workers and not running.is_in_first_step():
                running.add(self.stage, early_wait_ns=waited_ns, early_calls=1)
            ticket = self.iteration.ticket(self.iteration.epoch, number)
            running.delivered((-ticket, None), waited_ns, ready)

    def stop(self, close: Callable[[], None]) -> None:
        call(self.stage.register_part("stop", "DataLoader stop"), close, (), None, None, 0)

    def sized(
        self, workers: int, buffer: int, why: Why, obstacle: str | None, has_threads: bool = False
    ) -> None:
        tallies.put(self.stage, SIZING, [workers, buffer, why, not has_threads])
        if obstacle is not None:
            tallies.add(self.stage, STAYS, [1], obstacle)
