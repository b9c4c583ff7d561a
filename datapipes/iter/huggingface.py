"""What `IterableWrapper` must know of a Hugging Face stream."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from datapipes.core import peers
from datapipes.epoch.upstream import RANKS, WORKERS, Levels


def is_stream(data: object) -> bool:
    return peers.is_instance(data, "datasets.iterable_dataset", "IterableDataset")


def levels_of(stream: Any) -> Levels:
    """It divides itself among a loader's workers, and `split_dataset_by_node` among ranks."""
    return WORKERS | RANKS if getattr(stream, "_distributed", None) else WORKERS


class Replayed:
    """The stream without its state."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def __iter__(self) -> Iterator[Any]:
        return iter(self.stream)  # type: ignore[no-any-return]


def for_a_pass(stream: Any, has_its_state: bool) -> Any:
    """A loaded state would stay with it for later epochs, and lacks what its shuffle holds."""
    steps = [getattr(stream, "_ex_iterable", None)]
    for step in steps:
        steps += filter(None, [getattr(step, "ex_iterable", None)])
        steps += getattr(step, "ex_iterables", ())
    holds_items = any(hasattr(step, "buffer_size") for step in steps)
    if holds_items and not has_its_state:
        return Replayed(stream)
    other = object.__new__(type(stream))  # `copy.copy` would share its dictionary
    vars(other).update(vars(stream))
    return other
