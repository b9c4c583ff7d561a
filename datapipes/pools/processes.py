"""Worker processes for a parallel map.

`ProcessPoolExecutor` cannot stop a busy worker before Python 3.14, fails every pending item when
one worker dies, and leaves its workers behind if the parent is killed.
"""

from __future__ import annotations

import contextlib
import fcntl
import multiprocessing
import os
import pickle
import selectors
import signal
import sys
import threading
import time
from collections import deque
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from datapipes.pools.mapping import Failure, Result, Task, Work
from datapipes.pools.threads import forked, join_threads
from instrument import place

GRACE_S = 0.2  # for an idle worker to exit by itself


class WorkerDied(RuntimeError):
    pass


def _dumps(value: Any) -> bytes:
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError):  # a local class or function
        import cloudpickle

        return cloudpickle.dumps(value)  # type: ignore[no-any-return]


class _Worker:
    def __init__(self, context: Any, number: int, work: Work) -> None:
        self.connection, theirs = context.Pipe()
        self.tasks: list[int] = []  # sent and not answered, oldest first
        self.death: WorkerDied | None = None
        is_copy = context.get_start_method() == "fork"
        self.process = context.Process(
            target=_serve,
            args=(theirs, self.connection if is_copy else None, number, work if is_copy else None),
            name=f"parallel_map {number}",
            daemon=True,
        )
        self.process.start()
        theirs.close()


def _load(worker: _Worker) -> int:
    return 0 if worker.death else len(worker.tasks)


class ProcessPool:
    def __init__(self, work: Work, workers: int, ordered: bool, start_method: str | None) -> None:
        if multiprocessing.current_process().daemon:
            raise RuntimeError(
                'kind="process" cannot run in a DataLoader worker or another daemonic process: '
                'use kind="thread", or give the DataLoader more workers'
            )
        self.results: SimpleQueue[tuple[int, bytes | Failure]] = SimpleQueue()
        self._workers: list[_Worker] = []
        self._backlog: deque[tuple[int, bytes]] = deque()
        self._ordered = ordered
        self._collector: threading.Thread | None = None
        self._pid, self._lock = os.getpid(), threading.Lock()
        # get_context(None) would fix the program's start method for good.
        default = multiprocessing.get_start_method(allow_none=True)
        context = multiprocessing.get_context(
            start_method or default or multiprocessing.get_all_start_methods()[0]
        )
        try:
            for number in range(workers):
                self._workers.append(_Worker(context, number, work))
            if context.get_start_method() != "fork":
                import cloudpickle

                by_value = cloudpickle.dumps(work)  # a notebook's functions cannot be imported
                for worker in self._workers:
                    with contextlib.suppress(OSError):  # the collector reports a death
                        worker.connection.send_bytes(by_value)
            self._collector = threading.Thread(target=self._collect, name="results", daemon=True)
            self._collector.start()
        except BaseException:
            self.close()
            raise

    def submit(self, task: Task) -> None:
        if os.getpid() != self._pid:
            raise forked()
        try:
            self._backlog.append((task[0], _dumps(task)))
        except Exception as error:
            self.results.put((task[0], Failure(error)))
        self._dispatch()

    def unpack(self, entry: tuple[int, bytes | Failure]) -> Result:
        index, data = entry
        try:
            value, origin = pickle.loads(data) if isinstance(data, bytes) else (data, None)
        except Exception as error:
            value, origin = Failure(error), None
        return index, value, origin

    def _dispatch(self) -> None:
        """In order, tasks queue up in the workers. Otherwise none may wait behind a slow one."""
        while self._backlog:
            with self._lock:
                worker = min(self._workers, key=_load, default=None)
                if worker is None or not self._backlog or (_load(worker) and not self._ordered):
                    return
                index, data = self._backlog.popleft()
                if worker.death is not None:
                    self.results.put((index, Failure(worker.death)))
                    continue
                worker.tasks.append(index)
            with contextlib.suppress(OSError):  # the collector reports a death
                worker.connection.send_bytes(data)

    def close(self) -> None:
        if os.getpid() != self._pid:  # a forked child has dropped its copy
            return
        self._backlog.clear()
        for worker in self._workers:
            if worker.tasks:
                worker.process.kill()
            else:
                with contextlib.suppress(OSError):
                    worker.connection.send_bytes(b"")
        deadline = time.monotonic() + GRACE_S
        for worker in self._workers:
            worker.process.join(max(0, deadline - time.monotonic()))
            worker.process.kill()
            worker.process.join()
        if self._collector is not None:
            join_threads([self._collector])
        if self._collector is None or not self._collector.is_alive():
            for worker in self._workers:
                worker.connection.close()
        self._workers = []

    def _collect(self) -> None:
        """Take results as they come, so that a large one never holds its worker up."""
        alive = list(self._workers)
        with selectors.DefaultSelector() as selector:
            for worker in alive:
                selector.register(worker.connection, selectors.EVENT_READ, worker)
            while alive:
                ready = [key.data for key, _ in selector.select(0.2)]
                # A worker's own child may keep the connection open after its death.
                dead = [] if ready else [w for w in alive if not w.process.is_alive()]
                for worker in ready:
                    try:
                        data = worker.connection.recv_bytes()
                    except (EOFError, OSError):
                        dead.append(worker)
                    else:
                        self.results.put((worker.tasks.pop(0), data))
                for worker in dead:
                    alive.remove(worker)
                    selector.unregister(worker.connection)
                    self._bury(worker)
                if not self._ordered:
                    self._dispatch()

    def _bury(self, worker: _Worker) -> None:
        if worker.tasks:
            worker.process.join(1)
        code = worker.process.exitcode
        how = f"signal {-code}" if code is not None and code < 0 else f"exit code {code}"
        with self._lock:
            worker.death = WorkerDied(f"worker process {worker.process.pid} died with {how}")
            for index in worker.tasks:
                self.results.put((index, Failure(worker.death)))


def _serve(connection: Connection, parents_end: Connection | None, number: int, work: Any) -> None:
    _leave_signals_to_the_parent()
    _die_with_the_parent()
    if parents_end is not None:
        parents_end.close()
    place.pool_worker = number
    _part_ways()
    work = work or pickle.loads(connection.recv_bytes())
    tasks: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_receive, args=(connection, tasks), daemon=True).start()
    while data := tasks.get():
        try:
            index, item, origin, handover = pickle.loads(data)
            handover.install()
            data = _dumps(work(index, item, origin)[1:])
        except Exception as error:
            data = _dumps((Failure(error), None))
        connection.send_bytes(data)


def _leave_signals_to_the_parent() -> None:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, lambda *_: None)  # SIG_IGN would pass to the work's subprocesses
    signal.siginterrupt(signal.SIGINT, False)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # how multiprocessing ends a worker at exit


def _die_with_the_parent() -> None:
    """On Linux, even in work that holds the GIL: the kernel signals when this pipe closes."""
    parent = multiprocessing.parent_process()
    if parent is not None and hasattr(fcntl, "F_SETSIG"):
        with contextlib.suppress(OSError):
            fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)


def _receive(connection: Connection, tasks: SimpleQueue[bytes]) -> None:
    """On a thread, so that the parent's sending never waits for the work."""
    try:
        while True:
            tasks.put(connection.recv_bytes())
    except (EOFError, OSError):
        os._exit(1)  # the parent is gone


def _part_ways() -> None:
    """Forked workers would all draw the same random numbers, and hang in torch's thread pool."""
    if (numpy := sys.modules.get("numpy.random")) is not None:
        numpy.seed()
    if (torch := sys.modules.get("torch")) is not None:
        torch.set_num_threads(1)
        torch.default_generator.seed()
