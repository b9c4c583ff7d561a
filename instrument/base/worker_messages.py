"""Has a DataLoader's running workers call a function.

With a plain Dataset a worker runs nothing of ours, and hears only its queue of indices. So the
call rides on a message that torch sends anyway, and is made as that is unpickled.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

Update = functools.partial[None]


def send(iterator: Any, update: Update) -> None:
    """Have each of the iterator's workers call `update` at its next message."""
    queues = getattr(iterator, "_index_queues", [])
    for number, queue in enumerate(queues):
        if type(queue) is not _QueueStandIn:
            queue = queues[number] = _QueueStandIn(iterator, number, queue)
        queue.updates[update.func] = update  # only the latest of its kind


class _QueueStandIn:
    """Stands in for a worker's queue for one message."""

    def __init__(self, iterator: Any, number: int, queue: Any) -> None:
        self.iterator, self.number, self.queue = weakref.ref(iterator), number, queue
        self.updates: dict[object, Update] = {}

    def put(self, message: object) -> None:
        if (iterator := self.iterator()) is not None:
            iterator._index_queues[self.number] = self.queue
        # The last message, None, may be sent at exit, when nothing of ours pickles any more.
        updates = list(self.updates.values())
        self.queue.put(None if message is None else _MessageWithUpdates(updates, message))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.queue, name)


class _MessageWithUpdates:
    def __init__(self, updates: list[Update], message: object) -> None:
        self.updates, self.message = updates, message

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self.updates, self.message)


def _received(updates: list[Update], message: object) -> object:
    for update in updates:
        update()
    return message
