"""grain's worker processes, which learn from their start-up function whom they work for."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from _native.stages.proxies import call
from instrument.adapters.patches import Method
from instrument.api.context import Handover
from instrument.stage import Stage


class Assignment:
    """Takes the place of `worker_init_fn`, and calls it."""

    def __init__(self, pool: Stage, initialise: Callable[[], object] | None) -> None:
        self.work = pool.register_work(pool.label)
        self.send = pool.register_part("send", f"{pool.label} send")
        self.handover, self.initialise = Handover(), initialise

    def __call__(self) -> None:
        global _assignment
        self.handover.install()
        if self.initialise is not None:
            self.initialise()
        _assignment = self


_assignment: Assignment | None = None


def assignment() -> Assignment | None:
    """This thread's, if it is the one that runs a worker's pipeline."""
    return _assignment if threading.current_thread() is threading.main_thread() else None


def start(original: Method, iterator: Any, pool: Stage) -> Any:
    initialise = iterator._worker_init_fn
    iterator._worker_init_fn = Assignment(pool, initialise)
    try:
        return original(iterator)
    finally:
        iterator._worker_init_fn = initialise


def timed_send(original: Method, *args: Any, **kwargs: Any) -> Any:
    """For the copy of an element into shared memory."""
    if (assigned := assignment()) is None:
        return original(*args, **kwargs)
    return call(assigned.send, original, args, kwargs)
