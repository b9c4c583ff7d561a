"""Small numbers for the distinct rows of some columns, so that Python sees each only once."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc


def distinct(*columns: pa.Array) -> tuple[list[tuple[Any, ...]], pa.Array]:
    """The distinct rows, and for each row its place among them.

    >>> rows, places = distinct(pa.array(["a", "b", "a"]), pa.array([None, 1, None]))
    >>> rows, places.to_pylist()
    ([('a', None), ('b', 1)], [0, 1, 0])
    """
    places, count = pa.repeat(pa.scalar(0, pa.int32()), len(columns[0])), 1
    for column in columns:
        codes = column.indices if pa.types.is_dictionary(column.type) else column
        if not _varies(codes):
            continue
        if count > 1:
            codes = pc.dictionary_encode(codes, null_encoding="encode").indices
            codes = pc.add(pc.multiply(codes.cast(pa.int64()), count), places)
        encoded = pc.dictionary_encode(codes, null_encoding="encode")
        places, count = encoded.indices, len(encoded.dictionary)
    # Places are given in order of appearance, so a row is the first of its kind where they peak.
    firsts = pc.indices_nonzero(pc.pairwise_diff(pc.cumulative_max(places)).fill_null(1))
    return list(zip(*(column.take(firsts).to_pylist() for column in columns), strict=True)), places


def _varies(column: pa.Array) -> bool:
    if column.null_count or not len(column):
        return bool(column.null_count < len(column))
    return bool(pc.any(pc.not_equal(column, column[0])).as_py())


class Numbering:
    """Numbers that stay the same from batch to batch. `values[number]` is the way back."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self._numbers: dict[Hashable, int] = {}

    def number(self, value: Hashable) -> int:
        number = self._numbers.setdefault(value, len(self.values))
        if number == len(self.values):
            self.values.append(value)
        return number
