"""A thread of the user's that reads a loader for the main thread: how long does that one wait?

Queues, events, semaphores and futures are all made of `threading.Condition`. One that the reading
thread notifies leads to the loop, so the main thread's waits on it are waits for data.
"""

from __future__ import annotations

import threading
import weakref
from types import FrameType
from typing import Any

from _native.stages import running
from _native.system.clock import now_ns
from instrument.adapters.loop import devices
from instrument.adapters.patches import Method, Patches
from instrument.base import locations, machine
from instrument.base.weak_maps import WeakMap
from instrument.stage import Stage


class _Feed:
    """One thread's reading of one stage."""

    def __init__(self, stage: Stage) -> None:
        self.stage = weakref.ref(stage)  # a pipeline that is built again takes over its row
        self.taken_at: int | None = None
        self.main_cpu_ns = machine.main_thread_cpu_ns()

    def take(self, waited_ns: int) -> None:
        """The first take only starts the clock: the first batch is timed where it is read."""
        last, self.taken_at = self.taken_at, now_ns()
        if last is not None:
            passed = self.taken_at - last
            self.add(taker_ns=passed, taker_wait_ns=min(waited_ns, passed))

    def add(self, **amounts: int) -> None:
        if (stage := self.stage()) is not None:
            running.add(stage, **amounts)


class _Reading(threading.local):
    feed: _Feed | None = None


_reading = _Reading()
_fed: WeakMap[Any, _Feed] = WeakMap()
_unpatched: list[Patches] = []


def install(patches: Patches) -> None:
    """Conditions are left alone until a loop turns up on another thread."""
    global _reading
    _reading, _unpatched[:] = _Reading(), [patches]
    patches.on_undo(_unpatched.clear)
    patches.on_undo(_fed.clear)


def follow(stage: Stage, item: int, caller: FrameType) -> None:
    """This thread, which is not the main one, is about to call `stage`."""
    while _unpatched:
        patches = _unpatched.pop()
        for name, make in (("notify", _notify), ("wait", _wait), ("__enter__", _enter)):
            patches.replace_method(threading.Condition, name, make)
    feed = _reading.feed
    if feed is None or (item == 0 and feed.stage() is not stage):
        _reading.feed = _Feed(stage)
        code = locations.programs_frame(caller).f_code
        running.add(
            stage.register_part("thread", *locations.name_and_source(code)), worker_starts=1
        )
        return
    before, feed.main_cpu_ns = feed.main_cpu_ns, machine.main_thread_cpu_ns()
    running.add(stage, looks_while_main_ran=before is None or feed.main_cpu_ns != before)


def feeds_main() -> bool:
    """Has the main thread taken items from a thread that reads a stage?"""
    return any(feed.taken_at is not None for feed in list(_fed.values()))


def _own_feed() -> _Feed | None:
    """What a stage does with conditions inside its call is its own affair."""
    return None if _reading.feed is None or running.running_stage() else _reading.feed


def _feed_for_main(condition: object) -> _Feed | None:
    is_main = threading.get_ident() == threading.main_thread().ident
    return _fed.get(condition) if is_main else None


def _notify(original: Method) -> Method:
    def notify(condition: Any, *args: Any, **kwargs: Any) -> Any:
        if (feed := _own_feed()) is not None:
            _fed[condition] = feed
        return original(condition, *args, **kwargs)

    return notify


def _enter(original: Method) -> Method:
    def __enter__(condition: Any) -> Any:
        if (feed := _feed_for_main(condition)) is not None:
            feed.take(0)
        return original(condition)

    return __enter__


def _wait(original: Method) -> Method:
    def wait(condition: Any, *args: Any, **kwargs: Any) -> Any:
        start, feed = now_ns(), _feed_for_main(condition)
        check = devices.begin_check(stage) if (stage := feed and feed.stage()) else None
        notified = original(condition, *args, **kwargs)
        if check is not None:
            check()
        if (feed := _own_feed()) is not None:
            feed.add(held_back_ns=now_ns() - start)
        elif (feed := _feed_for_main(condition)) is not None:
            feed.take(now_ns() - start)
        return notified

    return wait
