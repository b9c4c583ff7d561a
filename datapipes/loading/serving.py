"""A worker's life. Tasks and results are short records on pipes, which point into shared memory."""

from __future__ import annotations

import contextlib
import functools
import os
import struct
import sys
import time
from types import SimpleNamespace
from typing import Any, NamedTuple

from _native.stages import running
from _native.stages.proxies import call
from _native.system import changes
from datapipes.core.remote_errors import Failure
from datapipes.epoch import jobs
from datapipes.loading import blocks, open_files, seeding, streams
from datapipes.loading.blocks import Blocks
from datapipes.loading.fetching import Fetcher
from datapipes.loading.recipe import Made, Order, Recipe
from datapipes.loading.recording import Fetches
from datapipes.loading.safety import Guard
from datapipes.pools import children
from datapipes.pools.slots import Slots
from instrument.adapters.dataloader import worker_updates
from instrument.api.context import Setting
from instrument.base import topology

TASK = struct.Struct("qqq")  # its number, and its block's offset and size; -1 to leave
# The worker, the task, the block, seconds, CPU seconds, and whether the loop can use it as it is.
RESULT = struct.Struct("qqqqddq")
# The table has the present epoch, and then for each worker its task and its place in that.
IDLE, LEFT = -1, -2


class Task(NamedTuple):
    epoch: int
    batch: int
    order: Order | streams.Request
    setting: Setting


class Seat(NamedTuple):
    number: int
    total: int
    seed: int
    tasks: Any
    results: Any
    orders: Blocks
    batches: Blocks
    table: Slots
    board: Any  # on which a pipe's streams are compared


class _Unwanted(BaseException):
    """The loop has left this epoch."""


def table_in(slots: Slots, workers: int) -> memoryview:
    return slots.view(0, 8 * (1 + 2 * workers)).cast("q")


def serve(
    seat: Seat,
    recipe: Recipe,
    inherited: list[Any],
    offsets: dict[int, int],
    sockets: dict[int, int],
) -> None:
    children.become_a_worker()
    open_files.make_own(offsets)
    for each in inherited:
        each.close()
    with contextlib.suppress(AttributeError, OSError):  # waking up must not interrupt the loop
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    server = _Server(seat, recipe, sockets)
    with contextlib.suppress(BrokenPipeError):  # the loop's process is gone
        while record := os.read(seat.tasks.fileno(), TASK.size):
            if (task := TASK.unpack(record))[0] < 0:
                break
            server.run(*task)
    server.table[server.cell] = LEFT
    server.close()


class _Server:
    def __init__(self, seat: Seat, recipe: Recipe, sockets: dict[int, int]) -> None:
        self.seat, self.recipe = seat, recipe
        self.table, self.cell = table_in(seat.table, seat.total), 1 + 2 * seat.number
        self.work = recipe.stage.register_work("DataLoader worker")
        self.send = recipe.stage.register_part("send", "DataLoader send")
        self.epoch, self.followed = -1, (-1, Setting())
        self.readers: dict[int, Any] = {}
        self.fetcher: Fetcher | None = None
        self.failure: BaseException | None = None
        self.info = _introduce(seat, recipe.dataset)
        subjects = recipe.step or recipe.dataset, recipe.collate_fn
        self.guard = Guard(subjects, sockets) if recipe.is_auto and recipe.learnt else None
        jobs.notice_questions(self.info)
        seeding.seed_all(streams.seed_of_worker(seat.seed, seat.number))
        try:
            if recipe.worker_init_fn is not None:
                recipe.worker_init_fn(seat.number)
                if self.guard is not None:
                    self.guard.initialized()
        except Exception as error:
            self.failure = error

    def run(self, number: int, offset: int, size: int) -> None:
        self.table[self.cell], self.table[self.cell + 1] = number, -1
        began, cpu = time.perf_counter(), time.process_time()
        result: Any = None
        try:
            task: Task = self.seat.orders.unpack(offset, size, lends=False)[0]
            if task.epoch == self.table[0]:
                self._follow(task)
                result = call(self.work, self._make, (task,))
        except _Unwanted:
            pass
        except BaseException as error:
            result = Failure(error), self.table[self.cell + 1]
        try:
            block = call(self.send, self.seat.batches.pack, (result,))
        except Exception as error:
            block = self.seat.batches.pack(result := (Failure(error), -1))
        is_whole = type(result) is Made and not (result.is_empty or result.obstacle)
        del result
        seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
        self.table[self.cell] = IDLE
        record = RESULT.pack(self.seat.number, number, *block, seconds, cpu, is_whole)
        os.write(self.seat.results.fileno(), record)

    def _follow(self, task: Task) -> None:
        if self.followed != (changes.count(), task.setting):
            self.followed = changes.count(), task.setting
            worker_updates.follow(task.setting)
        if task.epoch != self.epoch:
            self.epoch, self.work.calls = task.epoch, 0
            topology.loader_iteration.worker_epoch = task.epoch
            self.fetches = Fetches(self.recipe.stage, in_a_worker=True)
            self.readers.clear()

    def _make(self, task: Task) -> Made:
        if self.failure is not None:
            raise self.failure
        running.set_ticket(topology.loader_iteration.ticket(task.epoch, task.batch))
        if isinstance(task.order, streams.Request):
            return self._read(task.order)
        if self.fetcher is None:
            self.fetcher = Fetcher(self.recipe, self._reach)
        made: Made = self.fetches.make(self.fetcher, task.order)
        obstacle = self.guard and self.guard.after_batch()
        return made._replace(obstacle=obstacle) if obstacle else made

    def _reach(self, position: int) -> None:
        if self.table[0] != self.epoch:
            raise _Unwanted
        self.table[self.cell + 1] = position

    def _read(self, request: streams.Request) -> Made:
        if request.share not in self.readers:
            if request.piece is None and self.recipe.head is not None:  # it failed to open
                return Made(is_empty=True)
            if request.begin is not None:
                request.begin()
            worker = topology.loader_worker()
            reader = streams.reader_for(self.recipe, request, self.seat.board, worker)
            self.readers[request.share] = reader
        is_asked = self.recipe.head is not None or self.seat.number or self.recipe.has_users_init
        try:
            made: Made = self.fetches.make(self.readers[request.share], request)
        finally:
            is_alone = not (is_asked or jobs.was_consulted)
            if is_alone:  # it stays the only reader, also if it asks later
                object.__setattr__(self.info, "num_workers", 1)
        return made._replace(is_alone=is_alone)

    def close(self) -> None:
        self.readers.clear()
        if self.fetcher is not None:
            self.fetcher.close()


class _WorkerInfo(SimpleNamespace):
    """Without torch."""


def _introduce(seat: Seat, dataset: Any) -> Any:
    """Makes `get_worker_info()` answer."""
    fields = {"id": seat.number, "num_workers": seat.total, "seed": seat.seed + seat.number}
    jobs.forget_parents_loader()
    if (torchs := sys.modules.get("torch.utils.data._utils.worker")) is None:
        topology.worker_info = _WorkerInfo(**fields, dataset=dataset)
    else:
        vars(torchs)["_worker_info"] = torchs.WorkerInfo(**fields, dataset=dataset)
        blocks.collate_into(functools.partial(Blocks.allocate, seat.batches))
    return topology.loader_worker_info()
