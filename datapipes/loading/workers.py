"""The loop's side of a loader's workers. It has no thread, so results wait to be read."""

from __future__ import annotations

import itertools
import os
import select
import time
import weakref
from typing import Any, NamedTuple

from _native.stages import running
from datapipes.loading import open_files, serving
from datapipes.loading.blocks import Blocks
from datapipes.loading.recipe import Recipe
from datapipes.loading.serving import IDLE, LEFT, RESULT, TASK, Seat, Task
from datapipes.pools import children, forking
from datapipes.pools.slots import Slots
from datapipes.pools.threads import forked
from instrument.adapters.dataloader.iterations import Iteration
from instrument.base import topology

MOST_TASKS = 160  # their records fit into the smallest pipe, so the loop never waits to write one
GRACE_S = 5.0  # for a worker to finish its sample, as it may be writing to a cache
LOOK_EVERY_MS = 500  # a worker's own child may keep its sentinel open after its death


class Reply(NamedTuple):
    batches: Blocks
    offset: int
    size: int
    seconds: float
    cpu: float
    is_whole: bool

    def open(self) -> tuple[Any, int]:
        return self.batches.unpack(self.offset, self.size)


class Died(Exception):
    def __init__(self, text: str, task: int, position: int) -> None:
        self.text, self.task, self.position = text, task, position


class Pool:
    """Any idle worker takes the next task, unless the pool `is_addressed`."""

    def __init__(
        self,
        recipe: Recipe,
        iteration: Iteration,
        context: Any,
        most: int,
        seed: int,
        is_addressed: bool,
        board: Any = None,
    ) -> None:
        self.recipe, self.most, self.seed, self.board = recipe, most, seed, board
        self.size, self.is_addressed, self.has_answered = 0, is_addressed, False
        self.replies: dict[int, Reply] = {}
        self.unanswered: set[int] = set()
        self._iteration, self._context, self._pid = iteration, context, os.getpid()
        self._numbers, self._first_wanted = itertools.count(), 0
        self._orders, self._slots = Blocks(), Slots()
        self._slots.take(8 * (1 + 2 * most))
        self._table = serving.table_in(self._slots, most)
        self._table[0] = iteration.epoch
        self._results, self._results_end = context.Pipe(duplex=False)
        os.set_blocking(self._results.fileno(), False)
        self._queues: list[tuple[Any, Any]] = []
        self._processes: dict[int, Any] = {}
        self._unborn: list[int] = []
        self._batches: dict[int, Blocks] = {}
        self._pipes = [self._results, self._results_end]
        parts = self._table, self._queues, self._processes, self._batches, self._pipes
        self._finalizer = weakref.finalize(self, _stop, self._pid, *parts)
        self._finalizer.atexit = False  # multiprocessing ends its daemons itself

    @property
    def is_closed(self) -> bool:
        return not self._finalizer.alive

    def resize(self, size: int) -> None:
        """New workers wait for `launch`, so that the first has work while the others start."""
        for number in range(size, self.size):
            if self._unborn:
                self._unborn.pop()
            else:
                os.write(self._queues[number * self.is_addressed][1].fileno(), TASK.pack(-1, 0, 0))
        if self.size < size:
            self._bury()
            self._read()  # what those who have left have made
            taken = {*self._processes, *self._unborn}
            free = (number for number in range(self.most) if number not in taken)
            new = list(itertools.islice(free, size - self.size))
            self._unborn, size = self._unborn + new, self.size + len(new)
            while len(self._queues) < (size if self.is_addressed else 1):
                self._queues.append(self._context.Pipe(duplex=False))
        self.size = size

    def launch(self) -> None:
        if self._unborn:
            began = time.perf_counter_ns()
            while self._unborn:
                self._start(self._unborn.pop(0))
            running.waited(time.perf_counter_ns() - began)

    def _start(self, number: int) -> None:
        self._batches[number], self._table[1 + 2 * number] = Blocks(), IDLE
        pipes = self._queues[number * self.is_addressed][0], self._results_end
        memory = self._orders, self._batches[number], self._slots
        seat = Seat._make((number, self.most, self.seed, *pipes, *memory, self.board))
        is_copy = self._context.get_start_method() == "fork"
        inherited = [self._results, *(queue[1] for queue in self._queues)] * is_copy
        offsets = open_files.offsets() if is_copy else {}
        sockets = open_files.sockets() if is_copy and self.recipe.is_auto else {}
        process = self._context.Process(
            target=serving.serve,
            args=(seat, self.recipe, inherited, offsets, sockets),
            name=f"DataLoader {number}",
            daemon=True,
        )
        outer, topology.starting.iteration = topology.starting.iteration, self._iteration
        try:
            forking.fork_worker(process.start) if is_copy else process.start()
        finally:
            topology.starting.iteration = outer
        if not self._processes:
            running.add(self._iteration.start, worker_starts=1)
        self._processes[number] = process

    def submit(self, task: Task, worker: int = 0) -> int:
        if os.getpid() != self._pid:
            raise forked()
        block, number = self._orders.pack(task), next(self._numbers)
        self.unanswered.add(number)
        os.write(self._queues[worker * self.is_addressed][1].fileno(), TASK.pack(number, *block))
        return number

    def collect(self, seconds: float = 0) -> None:
        """Takes what has come, and if that is nothing, waits for some. Raises `Died`."""
        if os.getpid() != self._pid:
            raise forked()
        if self._read() or not seconds:
            return
        waiting = select.poll()
        for each in (self._results.fileno(), *(e.sentinel for e in self._processes.values())):
            waiting.register(each, select.POLLIN)
        waiting.poll(min(LOOK_EVERY_MS, 1000 * seconds))
        if not self._read():
            self._bury()

    def _read(self) -> bool:
        try:
            records = os.read(self._results.fileno(), 2 * MOST_TASKS * RESULT.size)
        except BlockingIOError:
            return False
        self.has_answered = True
        for worker, task, *rest in RESULT.iter_unpack(records):
            self.unanswered.remove(task)
            self.replies[task] = Reply(self._batches[worker], *rest)
            if task < self._first_wanted:
                self._discard(task)
        return True

    def _discard(self, task: int) -> None:
        reply = self.replies.pop(task)
        reply.batches.discard(reply.offset, reply.size)

    def _bury(self) -> None:
        for number, process in list(self._processes.items()):
            if not process.is_alive():
                task, position = self._table[1 + 2 * number : 3 + 2 * number].tolist()
                if task != LEFT:
                    raise Died(children.death_of(process), task, position)
                self._processes.pop(number).close()

    def position_in(self, task: int) -> int | None:
        """Of the sample that a worker is at. None if none has begun the task."""
        cells = (1 + 2 * number for number in self._processes)
        return next((self._table[at + 1] for at in cells if self._table[at] == task), None)

    def turn_to(self, epoch: int) -> None:
        """Workers that stay drop what they were asked for until now."""
        self._table[0], self._first_wanted = epoch, next(self._numbers)
        for task in list(self.replies):
            self._discard(task)

    def close(self, at_once: bool = False) -> None:
        if at_once and os.getpid() == self._pid:
            for process in self._processes.values():
                process.kill()
        self.replies.clear()
        self._finalizer()
        self._table = memoryview(b"")
        self._orders.close()
        self._slots.close({})


def _stop(
    pid: int,
    table: memoryview,
    queues: list[tuple[Any, Any]],
    processes: dict[int, Any],
    batches: dict[int, Blocks],
    pipes: list[Any],
) -> None:
    if os.getpid() != pid:  # a forked child has dropped its copy
        return
    table[0], deadline = -1, time.monotonic() + GRACE_S
    try:
        for _, queue in queues:
            os.write(
                queue.fileno(), TASK.pack(-1, 0, 0) * (len(processes) if len(queues) == 1 else 1)
            )
        for process in processes.values():
            process.join(max(0, deadline - time.monotonic()))
    finally:  # also at a second Ctrl-C
        while processes:
            (process := processes.popitem()[1]).kill()
            process.join()
            process.close()
        for each in (*pipes, *itertools.chain(*queues), *batches.values()):
            each.close()
