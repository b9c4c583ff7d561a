"""Threads in place of workers, for a dataset that allows them and holds what no fork can share."""

from __future__ import annotations

import itertools
import threading
import time
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from _native.stages import running
from _native.stages.proxies import call
from datapipes.core.remote_errors import Failure
from datapipes.loading.fetching import Fetcher
from datapipes.loading.recipe import Made, Recipe
from datapipes.loading.recording import Fetches
from datapipes.loading.serving import Task
from datapipes.pools.threads import join_threads, start_thread
from instrument.adapters.dataloader.iterations import Iteration
from instrument.adapters.weighing import weigh
from instrument.api.context import Handover


class Reply(NamedTuple):
    result: Any
    size: int
    seconds: float
    cpu: float
    is_whole: bool

    def open(self) -> tuple[Any, int]:
        return self.result, self.size


class Threads:
    """It answers as a `workers.Pool` does."""

    is_addressed = has_answered = True
    board, most = None, 0

    def __init__(self, recipe: Recipe, iteration: Iteration) -> None:
        self.size, self.is_closed = 0, False
        self.replies: dict[int, Reply] = {}
        self.unanswered: set[int] = set()
        self._recipe, self._iteration, self._numbers = recipe, iteration, itertools.count()
        self._tasks: SimpleQueue[tuple[int, Task, Handover] | None] = SimpleQueue()
        self._done: SimpleQueue[tuple[int, Reply]] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._work = recipe.stage.register_work("DataLoader worker")

    def resize(self, size: int) -> None:
        for _ in range(size, self.size):
            self._tasks.put(None)
        for number in range(self.size, size):
            self._threads.append(start_thread(f"DataLoader {number}", self._serve, self._stop))
        self.size = size

    def launch(self) -> None:
        """Threads start at once."""

    def submit(self, task: Task, worker: int = 0) -> int:
        self.unanswered.add(number := next(self._numbers))
        self._tasks.put((number, task, Handover()))
        return number

    def collect(self, seconds: float = 0) -> None:
        try:
            while True:
                number, self.replies[number] = self._done.get(bool(seconds), min(seconds, 1.0))
                self.unanswered.remove(number)
                seconds = 0
        except Empty:
            pass

    def position_in(self, task: int) -> int | None:
        return None

    def _serve(self) -> None:
        fetcher, fetches, size = Fetcher(self._recipe), Fetches(self._recipe.stage, False), 0
        while (entry := self._tasks.get()) is not None and not self.is_closed:
            entry[2].install()
            began, cpu = time.perf_counter(), time.thread_time() + fetcher.others_cpu
            try:
                result = call(self._work, self._make, (fetches, fetcher, entry[1]))
                size = size or round(weigh(result.batch).tensor_bytes)
            except BaseException as error:
                result = Failure(error), -1  # type: ignore[assignment]
            times = time.perf_counter() - began, time.thread_time() + fetcher.others_cpu - cpu
            is_whole = type(result) is Made and not result.is_empty
            self._done.put((entry[0], Reply(result, size, *times, is_whole)))
            del entry, result
        fetcher.close()

    def _make(self, fetches: Fetches, fetcher: Fetcher, task: Task) -> Made:
        running.set_ticket(self._iteration.ticket(task.epoch, task.batch))
        return fetches.make(fetcher, task.order)  # type: ignore[no-any-return]

    def _stop(self, error: BaseException | None = None) -> None:
        self.is_closed = True
        self.resize(0)

    def close(self, at_once: bool = False) -> None:
        self._stop()
        join_threads(self._threads)
        self.replies.clear()
