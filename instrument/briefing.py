"""Tells a DataLoader's running workers what has changed in their parent.

With a plain Dataset a worker runs nothing of ours, and hears only its queue of indices. So the
news rides on a message that torch sends anyway, and takes effect as that is unpickled.
"""

from __future__ import annotations

import weakref
from typing import Any

from instrument import ambient
from instrument.ambient import Setting
from instrument.notices import describe, warn_once
from instrument.writing import switchboard


def follow(setting: Setting) -> None:
    """In a worker: take on the parent's profiles, guard and tags."""
    try:
        switchboard.catch_up()
        ambient.inherit(setting)
    except Exception as error:
        warn_once("briefing", f"a DataLoader worker does not follow its parent: {describe(error)}")


def brief(iterator: Any, setting: Setting) -> None:
    """Have each of the iterator's workers `follow(setting)` at its next message."""
    queues = getattr(iterator, "_index_queues", [])
    for number, queue in enumerate(queues):
        real = queue.queue if type(queue) is _Courier else queue
        queues[number] = _Courier(iterator, number, real, setting)


class _Courier:
    """Stands in for a worker's queue for one message."""

    def __init__(self, iterator: Any, number: int, queue: Any, setting: Setting) -> None:
        self.iterator, self.number = weakref.ref(iterator), number
        self.queue, self.setting = queue, setting

    def put(self, message: object) -> None:
        if (iterator := self.iterator()) is not None:
            iterator._index_queues[self.number] = self.queue
        # The last message, None, may be sent at exit, when nothing of ours pickles any more.
        self.queue.put(None if message is None else _Note(self.setting, message))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.queue, name)


class _Note:
    def __init__(self, setting: Setting, message: object) -> None:
        self.setting, self.message = setting, message

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self.setting, self.message)


def _received(setting: Setting, message: object) -> object:
    follow(setting)
    return message
