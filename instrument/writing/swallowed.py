"""Finds the exception that a stuck call catches again and again. It runs as a trace function."""

from __future__ import annotations

import json
from types import FrameType, TracebackType
from typing import Any

from _native.stages import running
from _native.system.clock import now_ns
from instrument.base.urls import without_secrets

FEWEST_CATCHES = 3
MOST_KINDS, MOST_TOLD, LONGEST_MESSAGE = 64, 3, 160
_NO_ERRORS = (StopIteration, StopAsyncIteration, GeneratorExit)


def listener_for(frame: FrameType) -> Listener | None:
    """None for a stage that takes from a queue, where timeouts are how it waits."""
    definition = getattr(running.running_stage(), "definition", {})
    return None if definition.get("queue") and definition.get("workers", 1) else Listener(frame)


class Listener:
    """An exception is heard in each frame that it reaches, so the last of those has caught it.

    It keeps no frame and no exception, which would live longer than in the program alone.
    """

    def __init__(self, innermost: FrameType) -> None:
        # A loop that never ends is in one of the functions that are running now.
        self._depths: dict[int, int] = {}
        frame: FrameType | None = innermost
        depth = 0
        while frame is not None:
            self._depths[id(frame.f_code)] = depth
            frame, depth = frame.f_back, depth - 1
        self._caught: dict[tuple[int, int, str], dict[str, Any]] = {}
        self._latest = 0, 0  # the ids of an exception, and of the last frame that it reached
        self._catch: dict[str, Any] | None = None  # what that counts as, if it goes no further

    def __call__(
        self, frame: FrameType, error: BaseException, traceback: TracebackType | None
    ) -> bytes | None:
        inner = traceback and traceback.tb_next
        goes_on = inner is not None and self._latest == (id(error), id(inner.tb_frame))
        caught = None if goes_on else self._catch
        self._latest, self._catch = (id(error), id(frame)), self._row(frame, error)
        if caught is None:
            return None
        caught["count"] += 1
        caught["at"] = now_ns()
        if caught["count"] < FEWEST_CATCHES:
            return None
        often = [key for key, row in self._caught.items() if row["count"] >= FEWEST_CATCHES]
        often.sort(key=lambda key: (key[0], -self._caught[key]["count"]))
        return json.dumps([self._caught[key] for key in often[:MOST_TOLD]]).encode()

    def _row(self, frame: FrameType, error: BaseException) -> dict[str, Any] | None:
        code, kind = frame.f_code, type(error)
        if id(code) not in self._depths or issubclass(kind, _NO_ERRORS):
            return None
        key = self._depths[id(code)], frame.f_lineno or 0, kind.__name__
        if key not in self._caught and len(self._caught) < MOST_KINDS:
            self._caught[key] = {
                "place": [code.co_filename, getattr(code, "co_qualname", code.co_name), key[1]],
                "error": kind.__name__,
                "message": without_secrets(_message(error), schemeless=True)[:LONGEST_MESSAGE],
                "count": 0,
            }
        return self._caught.get(key)


def _message(error: Any, depth: int = 0) -> str:
    """From its plain arguments, as `str()` may run the program's code."""
    parts = vars(BaseException)["args"].__get__(error)
    if issubclass(type(error), OSError):
        named = [vars(OSError)[name].__get__(error) for name in ("strerror", "filename")]
        parts = named if named[0] is not None else parts
    texts = [
        _message(part, depth + 1) if depth < 3 and issubclass(type(part), BaseException) else part
        for part in parts
    ]
    return ": ".join(
        str(text) for text in texts if type(text) is str or (type(text) is int and abs(text) < 1e18)
    )
