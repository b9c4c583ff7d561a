"""Giving each item its position."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any, TypeVar

from _native.pipes import combinators
from datapipes.bases.classes import Resumable, functional_datapipe
from datapipes.core import arguments, columns
from datapipes.resuming.place import Place

T = TypeVar("T")


@functional_datapipe("enumerate")
class Enumerator(Resumable[tuple[int, T]]):
    """Pairs each item with its position, counted from `starting_index`.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper("ab").enumerate(1))
    [(1, 'a'), (2, 'b')]
    """

    _by_position = True
    _keeps_keys = _one_for_one = True

    def __init__(self, source_datapipe: Iterable[T], starting_index: int = 0) -> None:
        self.source_datapipe = arguments.iterable("source_datapipe", source_datapipe)
        self.starting_index = arguments.count("starting_index", starting_index, least=None)

    def _open_pass(self, at: Place) -> Iterator[tuple[int, T]]:
        items, (wanted, start), first = (
            at.input(self.source_datapipe),
            at.demand,
            self.starting_index,
        )
        if not wanted:
            return combinators.Wrap(lambda: enumerate(items, first + start))
        numbers = (first + each for each in at.demand.positions())
        return combinators.Wrap(lambda: zip(numbers, items, strict=False))

    def __len__(self) -> int:
        return arguments.length_of(self.source_datapipe, self)


@functional_datapipe("add_index")
class IndexAdder(Resumable[dict[Any, Any]]):
    """Yields a copy of each dict, with its position under `index_name`.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper([{"x": "a"}, {"x": "b"}]).add_index())
    [{'x': 'a', 'index': 0}, {'x': 'b', 'index': 1}]
    """

    _by_position = True
    _keeps_keys = _one_for_one = True

    def __init__(
        self, source_datapipe: Iterable[dict[Any, Any]], index_name: str = "index"
    ) -> None:
        self.source_datapipe = arguments.iterable("source_datapipe", source_datapipe)
        self.index_name = index_name

    def _open_pass(self, at: Place) -> Iterator[dict[Any, Any]]:
        return self._numbered(at.demand.positions(), at.input(self.source_datapipe))

    def _numbered(self, numbers: Iterator[int], rows: Iterable[Any]) -> Iterator[dict[Any, Any]]:
        name = self.index_name
        for index, row in zip(numbers, rows, strict=False):
            if type(row) is dict:
                row = row.copy()
                row[name] = index
                yield row
            elif isinstance(row, MutableMapping):
                yield columns.with_field(row, name, index)
            else:  # the type of error is torchdata's
                raise NotImplementedError(
                    f"add_index needs dicts, not {type(row).__name__}; enumerate takes any item"
                )

    def __len__(self) -> int:
        return arguments.length_of(self.source_datapipe, self)
