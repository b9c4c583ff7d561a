"""Tells a DataLoader's running workers what has changed in their parent.

With a plain Dataset a worker runs nothing of ours, and hears only its queue of indices. So the
news rides on a message that torch sends anyway, and takes effect as that is unpickled.
"""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from _native import ambient, recorder
from instrument.ambient import encode_tags
from instrument.notices import describe, warn_once
from instrument.writing import switchboard


class Setting(NamedTuple):
    """The guard and the tags under which a pass began, in a form that pickles."""

    enabled: bool = True
    tags_as_json: bytes | None = None

    @classmethod
    def here(cls) -> Setting:
        return cls(ambient.get().enabled, ambient.get().tags_as_json)


_parents_guard = True
_parents_tags: set[str] = set()


def follow(setting: Setting) -> None:
    """In a worker: take on the parent's profiles, guard and tags. Tags of its own stay."""
    global _parents_guard
    try:
        switchboard.catch_up()
        if setting.enabled != _parents_guard:
            _parents_guard = setting.enabled
            recorder.set_ambient(ambient.get().with_guard(setting.enabled))
        if setting.tags_as_json or _parents_tags:
            here, given = ambient.get(), json.loads(setting.tags_as_json or "{}")
            own = {
                name: tag for name, tag in (here.tags or {}).items() if name not in _parents_tags
            }
            _parents_tags.update(given)
            merged = {**given, **own}
            recorder.set_ambient(here.with_tags(merged, encode_tags(merged)))
    except Exception as error:
        warn_once("briefing", f"a DataLoader worker does not follow its parent: {describe(error)}")


def brief(iterator: Any, setting: Setting) -> None:
    """Have each of the iterator's workers `follow(setting)` at its next messages."""
    queues = getattr(iterator, "_index_queues", [])
    for number, queue in enumerate(queues):
        queues[number] = _Courier(
            queues, number, queue.queue if type(queue) is _Courier else queue, setting
        )


class _Courier:
    """Stands in for a worker's queue, and then puts it back."""

    def __init__(self, queues: list[Any], number: int, queue: Any, setting: Setting) -> None:
        self.queues, self.number, self.queue, self.setting = queues, number, queue, setting
        # A new epoch's first message closes the old generator, which may restore the old tags.
        self.left = 2

    def put(self, message: object) -> None:
        self.left -= 1
        if self.left <= 0 or message is None:
            self.queues[self.number] = self.queue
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
