"""One map-style pipe into several."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

from _native.pipes import lookups
from datapipes.bases.classes import MapDataPipe, functional_datapipe
from datapipes.core import arguments
from datapipes.iter.splitting import kept_columns
from datapipes.map.indexed import indexable

T = TypeVar("T")


class _Column(MapDataPipe[T]):
    def __init__(self, datapipe: MapDataPipe[Sequence[T]], column: int) -> None:
        self.datapipe, self.column = datapipe, column

    __getitem__ = lookups.column

    def __len__(self) -> int:
        return arguments.length_of(self.datapipe, self)

    def _stage_traits(self) -> dict[str, Any]:
        return {"variant": self.column}


@functional_datapipe("unzip")
class UnZipper(MapDataPipe[T]):
    """Gives a pipe for each of the first `sequence_length` fields, but for `columns_to_skip`.

    >>> from datapipes import SequenceWrapper
    >>> letters, numbers = SequenceWrapper([("a", 1), ("b", 2)]).unzip(2)
    >>> letters[1], numbers[0]
    ('b', 1)

    Each pipe looks up the whole row by itself.
    """

    def __new__(
        cls,
        source_datapipe: MapDataPipe[Sequence[T]],
        sequence_length: int,
        columns_to_skip: Sequence[int] | None = None,
    ) -> Any:
        source = indexable("source_datapipe", source_datapipe)
        return [_Column(source, each) for each in kept_columns(sequence_length, columns_to_skip)]
