"""Several pipes into one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from _native import combinators
from datapipes import arguments
from datapipes.base import IterDataPipe, functional_datapipe

T = TypeVar("T")


@functional_datapipe("concat")
class Concater(IterDataPipe[T]):
    """All of each pipe in turn.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper("ab").concat(IterableWrapper("c")))
    ['a', 'b', 'c']
    """

    _keeps_keys = _merges = True

    def __init__(self, *datapipes: IterDataPipe[T]) -> None:
        self.datapipes = arguments.pipes("datapipes", datapipes, IterDataPipe)

    def __iter__(self) -> Iterator[T]:
        return combinators.Concat(self.datapipes)

    def __len__(self) -> int:
        return sum(arguments.length_of(pipe, self) for pipe in self.datapipes)


@functional_datapipe("mux")
class Multiplexer(IterDataPipe[T]):
    """One item from each pipe in turn, for as many whole rounds as the shortest allows.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper("abc").mux(IterableWrapper("XY")))
    ['a', 'X', 'b', 'Y']
    """

    _merges = True

    def __init__(self, *datapipes: Iterable[T]) -> None:
        self.datapipes = tuple(arguments.iterable("datapipes", pipe) for pipe in datapipes)

    def __iter__(self) -> Iterator[T]:
        return combinators.Mux(self.datapipes)

    def __len__(self) -> int:
        return _shortest(self.datapipes, self) * len(self.datapipes)


@functional_datapipe("zip")
class Zipper(IterDataPipe[tuple[Any, ...]]):
    """A tuple with one item from each pipe, until the shortest ends.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper("abc").zip(IterableWrapper(range(2))))
    [('a', 0), ('b', 1)]
    """

    def __init__(self, *datapipes: IterDataPipe[Any]) -> None:
        self.datapipes = arguments.pipes("datapipes", datapipes, IterDataPipe, least=0)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return combinators.Zip(self.datapipes)

    def __len__(self) -> int:
        return _shortest(self.datapipes, self)


def _shortest(sources: Iterable[object], pipe: object) -> int:
    return min((arguments.length_of(source, pipe) for source in sources), default=0)
