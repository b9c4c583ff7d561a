"""The moments at which a lower layer calls a higher one. `instrument.wiring` fills the lists."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

# The open sessions have changed. Gets all of them.
sessions_changed: list[Callable[[Any], None]] = []
# A spawned child has learnt what its ancestors record.
joined_parent: list[Callable[[], None]] = []
# A profile's section has begun, or is about to end. Gets its session, on the thread that asked.
section_started: list[Callable[[Any], None]] = []
section_stopping: list[Callable[[Any], None]] = []
# A thread asks what should watch its spans. Gets its sessions, and gives a probe or None.
probe_makers: list[Callable[[Any], Any]] = []
# A DataLoader is about to start workers. Gets it.
workers_starting: list[Callable[[Any], None]] = []
# A DataLoader is about to begin an epoch. Gets it.
epoch_starting: list[Callable[[Any], None]] = []
# Around the `iter()` that follows. They get the DataLoader and its `Iteration`.
iteration_starting: list[Callable[[Any, Any], None]] = []
iteration_started: list[Callable[[Any, Any], None]] = []
# In a DataLoader's worker: it has opened the dataset for an epoch. Gets the time when it began to.
worker_opened_dataset: list[Callable[[int], None]] = []
# A DataLoader has made an iterator. Gets that.
iterator_made: list[Callable[[Any], None]] = []
# The tuner asks whether an iterable dataset gives each worker its own samples. None: not known.
divides_among_workers: list[Callable[[Any], bool | None]] = []
