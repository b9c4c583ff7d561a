"""The threads that libraries start in a worker, as far as they are at work."""

from __future__ import annotations

import threading
import time

from _native.stages import tallies
from instrument.base import machine
from instrument.reading.tallies import THREADS, LibraryThreads
from instrument.stage import Stage

AT_WORK = 0.1  # of an even share of the threads' time; most pools only sleep


def note(stage: Stage) -> None:
    """On the worker's main thread."""
    own = time.thread_time_ns()
    if time.process_time_ns() - own < AT_WORK * own:
        return
    times = machine.thread_times()
    waited = times.get(threading.get_native_id(), (0, 0))[1]
    for thread in threading.enumerate():
        times.pop(thread.native_id or 0, None)
    even = (own + sum(ran for ran, _ in times.values())) / (len(times) + 1)
    busy = [each for each in times.values() if each[0] > AT_WORK * even]
    found = LibraryThreads(
        len(busy), own, sum(ran for ran, _ in busy), waited + sum(wait for _, wait in busy)
    )
    if found.own_ns >= LibraryThreads(*tallies.get(stage, THREADS)).own_ns:
        tallies.put(stage, THREADS, found)
