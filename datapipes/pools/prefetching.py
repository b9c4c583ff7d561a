"""A thread that reads ahead."""

from __future__ import annotations

import contextvars
import sys
import threading
import time
from collections.abc import Generator, Iterable
from queue import SimpleQueue
from time import perf_counter_ns
from typing import Any, TypeVar

from _native import running
from datapipes.pipe import Pipe, stage_of
from instrument.ambient import Handover

T = TypeVar("T")

# A thread cannot be stopped from outside: one blocked in the user's code ends when that returns.
CLOSE_TIMEOUT_S = 0.5


def start_thread(name: str, target: Any, *args: Any) -> threading.Thread:
    context = contextvars.copy_context()
    thread = threading.Thread(target=context.run, args=(target, *args), name=name, daemon=True)
    thread.start()
    return thread


def join_threads(threads: Iterable[threading.Thread]) -> None:
    if sys.is_finalizing():  # daemon threads no longer run
        return
    deadline = time.monotonic() + CLOSE_TIMEOUT_S
    for thread in threads:
        if thread.ident != threading.get_ident():  # the collector may close from any thread
            thread.join(max(0, deadline - time.monotonic()))


class _Ended:
    """Travels apart from data, so that an exception that is an item stays one."""

    def __init__(self, error: BaseException | None) -> None:
        self.error = error


def prefetch(source: Iterable[T], size: int) -> Generator[T, None, None]:
    # A credit lets the producer take one more item, and says how and when the consumer gave it.
    credits: SimpleQueue[tuple[Handover, int]] = SimpleQueue()
    ready: SimpleQueue[Any] = SimpleQueue()
    closed, handover = threading.Event(), Handover()
    thread = start_thread("prefetch", _produce, source, size, handover, credits, ready, closed)
    try:
        while True:
            occupancy, start = ready.qsize(), perf_counter_ns()
            entry = ready.get()
            if type(entry) is _Ended:
                running.waited(perf_counter_ns() - start)
                if entry.error is not None:
                    raise entry.error
                return
            running.delivered(entry[1], perf_counter_ns() - start, occupancy, entry[2])
            if not handover.is_current():
                handover = Handover()
            credits.put((handover, perf_counter_ns()))
            yield entry[0]
    finally:
        entry = None  # an error's traceback leads back to this frame
        closed.set()
        credits.put((handover, perf_counter_ns()))
        join_threads([thread])
        while not ready.empty():
            ready.get()


def _produce(
    source: Iterable[Any],
    size: int,
    handover: Handover,
    credits: SimpleQueue[tuple[Handover, int]],
    ready: SimpleQueue[Any],
    closed: threading.Event,
) -> None:
    stage = stage_of(source) if isinstance(source, Pipe) else None
    full_ns = held_up = 0
    try:
        handover.install()
        for item in source:
            ready.put((item, running.take_origin() if stage else None, full_ns))
            del item
            if held_up and stage:
                running.held_up(stage, held_up)
            size, full_ns, held_up = size - 1, 0, 0
            if size <= 0 or not credits.empty():
                start, was_full = perf_counter_ns(), credits.empty()
                (latest, given_at), size = credits.get(), size + 1
                if was_full:
                    full_ns, held_up = max(0, given_at - start), perf_counter_ns() - given_at
                if latest is not handover:
                    handover = latest
                    handover.install()
            if closed.is_set():
                return
    except BaseException as error:
        ready.put(_Ended(error))
    else:
        ready.put(_Ended(None))
