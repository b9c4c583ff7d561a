"""Worker processes for a parallel map.

`ProcessPoolExecutor` cannot stop a busy worker before Python 3.14, fails every pending item when
one worker dies, and leaves its workers behind if the parent is killed.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import selectors
import sys
import threading
import time
from collections import deque
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from _native.stages.proxies import call
from datapipes.core.remote_errors import Failure
from datapipes.pools import children, forking
from datapipes.pools.children import WorkerDied
from datapipes.pools.mapping import Result, Task, Work
from datapipes.pools.threads import forked, join_threads
from datapipes.pools.transfer import Shelf
from instrument.base import topology

GRACE_S = 0.2  # for an idle worker to exit by itself
_Entry = tuple[int, tuple[Shelf, bytes] | Failure]


class _Worker:
    def __init__(self, context: Any, number: int, work: Work, inputs: Shelf) -> None:
        self.connection, theirs = context.Pipe()
        self.results, self.is_ready, self.is_leaving = Shelf(), False, False
        self.tasks: list[int] = []  # sent and not answered, oldest first
        self.death: WorkerDied | None = None
        is_copy = context.get_start_method() == "fork"
        self.process = context.Process(
            target=_serve,
            args=(theirs, self.connection if is_copy else None, number, work if is_copy else None),
            kwargs={"inputs": inputs, "results": self.results},
            name=f"parallel_map {number}",
            daemon=True,
        )
        if is_copy:
            forking.fork_worker(self.process.start)
        else:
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
        if (gevent := sys.modules.get("gevent.monkey")) and gevent.is_module_patched("socket"):
            raise RuntimeError(
                'kind="process" cannot run once gevent has patched the standard library, as its '
                'connections would not wait: use kind="thread"'
            )
        self.results: SimpleQueue[_Entry] = SimpleQueue()
        self._work, self._inputs = work, Shelf()
        self._selector = selectors.DefaultSelector()
        self._alive: list[_Worker] = []
        self._workers: list[_Worker] = []
        self._backlog: deque[tuple[int, bytes]] = deque()
        self._ordered = ordered
        self._collector: threading.Thread | None = None
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._sending = threading.Lock()  # a worker gets its last task before it is told to leave
        self._context = children.context_for(start_method)
        try:
            self.resize(workers)
            self._collector = threading.Thread(target=self._collect, name="results", daemon=True)
            self._collector.start()
        except BaseException:
            self.close()
            raise

    def resize(self, workers: int) -> None:
        staying = [each for each in self._workers if not each.is_leaving]
        with self._sending:
            for worker in staying[workers:]:
                worker.is_leaving = True
                with contextlib.suppress(OSError):  # it ends after the tasks that it has
                    worker.connection.send_bytes(b"")
        for worker in [each for each in self._workers if each.is_leaving and each.death]:
            worker.process.join()
            worker.connection.close()
            with self._lock:
                self._workers.remove(worker)
        before = len(self._workers)
        for number in range(len(staying), workers):
            self._workers.append(_Worker(self._context, number, self._work, self._inputs))
        new = self._workers[before:]
        if new and self._context.get_start_method() != "fork":
            from instrument.base import by_value

            work = by_value.dumps(self._work)  # a notebook's functions cannot be imported
            for worker in new:
                with contextlib.suppress(OSError):  # the collector reports a death
                    worker.connection.send_bytes(work)
        for worker in new:
            self._alive.append(worker)
            self._selector.register(worker.connection, selectors.EVENT_READ, worker)
            worker.is_ready = True
        self._dispatch()

    def submit(self, task: Task) -> None:
        if os.getpid() != self._pid:
            raise forked()
        try:
            self._backlog.append((task[0], self._inputs.pack(task)))
        except Exception as error:
            self.results.put((task[0], Failure(error)))
        self._dispatch()

    def unpack(self, entry: _Entry) -> Result:
        index, data = entry
        try:
            value, origin = data[0].unpack(data[1]) if isinstance(data, tuple) else (data, None)
        except Exception as error:
            value, origin = Failure(error), None
        return index, value, origin

    def _dispatch(self) -> None:
        """In order, tasks queue up in the workers. Otherwise none may wait behind a slow one."""
        with self._sending:
            while self._backlog:
                with self._lock:
                    serving = [e for e in self._workers if e.is_ready and not e.is_leaving]
                    worker = min(serving, key=_load, default=None)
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
            self._selector.close()
        self._workers = []

    def _collect(self) -> None:
        """Take results as they come, so that a large one never holds its worker up."""
        alive = self._alive
        with self._selector as selector:
            while alive:
                ready = [key.data for key, _ in selector.select(0.2)]
                # A worker's own child may keep the connection open after its death.
                dead = [] if ready else [w for w in list(alive) if not w.process.is_alive()]
                for worker in ready:
                    try:
                        data = worker.connection.recv_bytes()
                    except (EOFError, OSError):
                        dead.append(worker)
                    else:
                        self.results.put((worker.tasks.pop(0), (worker.results, data)))
                for worker in dead:
                    alive.remove(worker)
                    selector.unregister(worker.connection)
                    self._bury(worker)
                if not self._ordered:
                    self._dispatch()

    def _bury(self, worker: _Worker) -> None:
        if worker.tasks:
            worker.process.join(1)
        with self._lock:
            worker.death = WorkerDied(children.death_of(worker.process))
            for index in worker.tasks:
                self.results.put((index, Failure(worker.death)))


def _serve(
    connection: Connection,
    parents_end: Connection | None,
    number: int,
    work: Any,
    inputs: Shelf,
    results: Shelf,
) -> None:
    children.become_a_worker()
    if parents_end is not None:
        parents_end.close()
    topology.pool_worker = number
    work = work or pickle.loads(connection.recv_bytes())
    tasks: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_receive, args=(connection, tasks), daemon=True).start()
    while data := tasks.get():
        try:
            index, item, origin, position, handover = inputs.unpack(data)
            handover.install()
            result = work(index, item, origin, position)[1:]
        except Exception as error:
            result = Failure(error), None
        call(work.sending, _send, (connection, results, result))
        del result


def _send(connection: Connection, shelf: Shelf, result: tuple[Any, Any]) -> None:
    try:
        data = shelf.pack(result)
    except Exception as error:
        data = shelf.pack((Failure(error), None))
    connection.send_bytes(data)


def _receive(connection: Connection, tasks: SimpleQueue[bytes]) -> None:
    """On a thread, so that the parent's sending never waits for the work."""
    try:
        while True:
            tasks.put(connection.recv_bytes())
    except (EOFError, OSError):
        os._exit(1)  # the parent is gone
