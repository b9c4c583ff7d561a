"""What the loop's process and its workers tell each other."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from datapipes.core.failures import Failed
from datapipes.loading.cursors import Manner
from datapipes.loading.pieces import Snapshot
from instrument.stage import Stage


class Learnt(NamedTuple):
    """From a dataset's first samples."""

    seeded: tuple[int, ...]  # the places in `seeding.every()` of what is seeded for each sample
    threads: int


@dataclass
class Recipe:
    """How batches are made. It holds no loader, so that dropping one ends its workers."""

    stage: Stage
    dataset: Any
    collate_fn: Callable[[Any], Any]
    is_batched: bool
    batch_size: int | None
    drop_last: bool
    worker_init_fn: Callable[[int], object] | None
    has_users_init: bool
    is_auto: bool
    may_use_threads: bool
    skips_errors: bool
    collate_may_draw: bool
    step: Callable[[Any], Any] | None = None  # for a pipe: makes a sample of an item of its head
    head: Any = None
    manner: Manner | None = None
    learnt: Learnt | None = None


class Order(NamedTuple):
    """A batch by its indices, or the part of it from `start` on."""

    seed: int
    indices: Any
    start: int = 0
    is_a_part: bool = False  # it is not collated
    made: list[Any] | None = None  # the samples before `start`


class Made(NamedTuple):
    batch: Any = None
    skipped: tuple[Failed, ...] = ()
    is_empty: bool = False  # all of its samples were skipped, or its stream has ended
    obstacle: str | None = None  # why no worker should have made it
    rest: list[Any] | None = None  # at a stream's end: its last samples, which fill no batch
    is_alone: bool = False  # the stream has not asked which worker it is in
    position: int = 0  # of a piece, after this batch
    snapshot: Snapshot | None = None  # if it has a new one
