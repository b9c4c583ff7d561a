"""Shard names from a pattern."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from _native.pipes import combinators
from datapipes.bases.classes import Resumable, functional_datapipe
from datapipes.core import arguments
from datapipes.iter.wrapping import listed_by
from datapipes.resuming.place import Place


@functional_datapipe("shard_expand")
class ShardExpander(Resumable[str]):
    """Expands each `{low..high}` in a name, both ends included, without looking at any file.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper(["train-{08..10}.tar"]).shard_expand())
    ['train-08.tar', 'train-09.tar', 'train-10.tar']

    A leading zero pads the numbers, and then both ends must have the same width.
    """

    _takes_any_items = _holds_items = True
    _keeps_keys = True

    def __init__(self, source_datapipe: Iterable[str]) -> None:
        self.source_datapipe = arguments.iterable("source_datapipe", source_datapipe)

    def _open_pass(self, at: Place) -> Iterator[str]:
        items, marks = at.follow(self.source_datapipe)
        return at.select(combinators.Expand(items, _expand, marks), marks.given)

    def _listed(self) -> list[str] | None:
        patterns = listed_by(self.source_datapipe)
        return None if patterns is None else [name for each in patterns for name in _expand(each)]


def _expand(pattern: str) -> Iterable[str]:
    import os
    import re

    pattern = os.fspath(pattern)
    start, *parts = re.split(r"\{([0-9]+)\.\.([0-9]+)\}", pattern)
    names: Iterable[str] = [start]
    for low, high, text in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        padded = low.startswith("0") and low != "0"
        if len(low) > len(high) or (padded and len(low) < len(high)):
            raise ValueError(f"shard_expand: {low} and {high} in {pattern!r} differ in padding")
        if int(low) >= int(high):
            raise ValueError(f"shard_expand: {low} must be below {high} in {pattern!r}")
        names = _numbered(names, range(int(low), int(high) + 1), len(low), text)
    return names


def _numbered(names: Iterable[str], numbers: range, width: int, text: str) -> Iterator[str]:
    return (name + str(number).zfill(width) + text for name in names for number in numbers)
