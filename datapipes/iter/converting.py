"""A map-style pipe, iterated."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sized
from typing import Any, TypeVar

from _native.pipes import combinators
from datapipes.bases.classes import MapDataPipe, Resumable
from datapipes.core import arguments
from datapipes.epoch.shares import count_of
from datapipes.resuming.place import Place

T = TypeVar("T")


class MapToIterConverter(Resumable[T]):
    """Looks up each of `indices`, by default 0 up to the length.

    >>> from datapipes import SequenceWrapper
    >>> list(SequenceWrapper({"a": 1, "b": 2}).to_iter_datapipe(["b", "a"]))
    [2, 1]

    `indices` may be a pipe, such as a `Sampler` or a shuffled and sharded range.
    """

    _keeps_keys = _one_for_one = True

    def __init__(self, datapipe: MapDataPipe[T], indices: Iterable[Any] | None = None) -> None:
        [self.datapipe] = arguments.pipes("datapipe", (datapipe,), MapDataPipe)
        if indices is None:
            if not isinstance(datapipe, Sized):
                raise TypeError(f"indices are needed, as {type(datapipe).__name__} has no length")
            indices = range(len(datapipe))
        elif isinstance(indices, Iterator):  # it would be empty in the second epoch
            indices = list(indices)
        self.indices = arguments.iterable("indices", indices)

    def _open_pass(self, at: Place) -> Iterator[T]:
        return combinators.Map(at.input(self.indices), self.datapipe.__getitem__)

    def _count(self, limit: int) -> int | None:
        return count_of(self.indices, limit)

    def __len__(self) -> int:
        return arguments.length_of(self.indices, self)


MapDataPipe.register_datapipe_as_function("to_iter_datapipe", MapToIterConverter)
