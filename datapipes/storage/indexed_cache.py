"""Keeping the items of a map-style pipe in memory."""

from __future__ import annotations

from typing import Any, TypeVar

from _native.pipes import lookups
from datapipes.bases.classes import MapDataPipe, functional_datapipe
from datapipes.core import arguments

T = TypeVar("T")


@functional_datapipe("in_memory_cache")
class InMemoryCacheHolder(MapDataPipe[T]):
    """Looks each index up once, and keeps the item in the dictionary `cache`.

    >>> from datapipes import SequenceWrapper
    >>> pipe = SequenceWrapper("ab").map(print).in_memory_cache()
    >>> pipe[1], pipe[1]
    b
    (None, None)

    Items are not copied: change one, and it stays changed.
    """

    _free_settings = ("cache",)

    def __init__(self, source_dp: MapDataPipe[T]) -> None:
        if not hasattr(type(source_dp), "__getitem__"):
            raise TypeError(f"source_dp must support indexing, unlike {type(source_dp).__name__}")
        self.source_dp = source_dp
        self.cache: dict[Any, T] = {}

    __getitem__ = lookups.cached

    def __len__(self) -> int:
        return arguments.length_of(self.source_dp, self)
