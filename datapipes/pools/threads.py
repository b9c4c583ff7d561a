"""The threads of parallel stages, and how they are stopped."""

from __future__ import annotations

import atexit
import contextvars
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import Any

from datapipes.core.graph import own_methods, sources_first
from datapipes.core.pipe import Pipe, is_pipe
from datapipes.pools import forking

# A thread cannot be stopped from outside: one blocked in the user's code ends when that returns.
CLOSE_TIMEOUT_S = 0.5
EXIT_TIMEOUT_S = 2.0


class Ended:
    """On a queue, the end of its items. It travels apart from data, as an error may be an item."""

    def __init__(self, error: BaseException | None) -> None:
        self.error = error


class Unwanted(SystemExit):
    """Unwinds a thread whose items nobody will take."""


# Makes a thread end, and its consumer raise the error if it asks for more.
Stop = Callable[[BaseException], None]
_running: dict[threading.Thread, Stop] = {}
_awaited: set[SimpleQueue[Any]] = set()


def start_thread(name: str, target: Callable[[], None], stop: Stop) -> threading.Thread:
    def run() -> None:
        try:
            context.run(target)
        finally:
            _running.pop(threading.current_thread(), None)

    _stop_threads_at_exit()
    forking.note_own_imports()
    context = contextvars.copy_context()
    thread = threading.Thread(target=run, name=name, daemon=True)
    _running[thread] = stop
    thread.start()
    return thread


def join_threads(threads: Iterable[threading.Thread], timeout: float = CLOSE_TIMEOUT_S) -> None:
    if sys.is_finalizing():  # daemon threads no longer run
        return
    deadline = time.monotonic() + timeout
    for thread in threads:
        # The collector may close from any thread.
        if thread.ident != threading.get_ident() and thread.is_alive():
            thread.join(max(0, deadline - time.monotonic()))


@functools.cache
def _stop_threads_at_exit() -> None:
    atexit.register(_at_exit)


def _at_exit() -> None:
    """A daemon thread that comes back from C++ code during finalization aborts the process."""
    threads = dict(_running)
    for stop in threads.values():
        stop(Unwanted())
    join_threads(threads, EXIT_TIMEOUT_S)


def after_fork() -> None:
    forking.after_fork()
    _here.reading = None
    _running.clear()
    while _awaited:
        _awaited.pop().put(Ended(forked()))


def forked() -> RuntimeError:
    return RuntimeError(
        "a parallel stage cannot go on in a forked child, as its workers stay with the parent: "
        "call iter() on the pipe again"
    )


class Reading:
    """A thread's pass over `source`. Stopping it wakes the parallel stages that it waits for."""

    def __init__(self, source: object) -> None:
        self._source, self.stopped = source, False
        self.queues: list[SimpleQueue[Any]] = []

    def begin(self) -> None:
        _here.reading = self

    def stop(self) -> None:
        self.stopped = True
        for queue in list(self.queues):
            queue.put(Ended(Unwanted()))

    def owns(self, pipe: Pipe) -> bool:
        """Past a fork, or a pipe of the user's, another reader may go on with the same pass."""
        roots: list[Any] = [self._source] if is_pipe(self._source) else []
        alone = sources_first(roots, lambda each: not (each._is_branch or own_methods(each)))
        return any(each is pipe for each, _ in alone)


class _Here(threading.local):
    reading: Reading | None = None


_here = _Here()


class Stoppable:
    """A block in which `pipe` waits on `queue`, which gets `Ended` if its reader stops or forks.

    Not `contextmanager`, which assigns to an exception that passes, and so fails on a frozen one.
    """

    _forget = _awaited.discard  # a block may end at exit, when this module's names are gone

    def __init__(self, pipe: Pipe, queue: SimpleQueue[Any]) -> None:
        reading, self._queue = _here.reading, queue
        self._reading = reading if reading is not None and reading.owns(pipe) else None

    def __enter__(self) -> None:
        _awaited.add(self._queue)
        if self._reading is not None:
            self._reading.queues.append(self._queue)
            if self._reading.stopped:
                self._reading.stop()

    def __exit__(self, *error: object) -> None:
        self._forget(self._queue)
        if self._reading is not None:
            self._reading.queues.remove(self._queue)
