"""Making a stream longer, and saying how long it is."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import TypeVar

from _native import combinators
from datapipes import arguments
from datapipes.base import IterDataPipe, functional_datapipe

T = TypeVar("T")


@functional_datapipe("cycle")
class Cycler(IterDataPipe[T]):
    """Reads its source `count` times, or for ever. It stores nothing: each pass is a new epoch.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper("ab").cycle(2))
    ['a', 'b', 'a', 'b']

    With no `count`, it ends after a pass that has no items.
    """

    _keeps_keys = True

    def __init__(self, source_datapipe: Iterable[T], count: int | None = None) -> None:
        self.source_datapipe = arguments.iterable("source_datapipe", source_datapipe)
        self.count = None if count is None else arguments.count("count", count, least=0)

    def __iter__(self) -> Iterator[T]:
        for _ in itertools.count() if self.count is None else range(self.count):
            empty = True
            for item in self.source_datapipe:
                empty = False
                yield item
            if empty and self.count is None:
                return

    def __len__(self) -> int:
        if self.count is None:
            raise arguments.no_length(self)
        return self.count * arguments.length_of(self.source_datapipe, self)


@functional_datapipe("repeat")
class Repeater(IterDataPipe[T]):
    """Yields each item, the same object, `times` times in a row. `times` is at least 2.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper("ab").repeat(2))
    ['a', 'a', 'b', 'b']
    """

    _keeps_keys = True

    def __init__(self, source_datapipe: Iterable[T], times: int) -> None:
        self.source_datapipe = arguments.iterable("source_datapipe", source_datapipe)
        self.times = arguments.count("times", times, least=2)

    def __iter__(self) -> Iterator[T]:
        times = self.times
        return combinators.Expand(
            self.source_datapipe, lambda item: itertools.repeat(item, times), False
        )

    def __len__(self) -> int:
        return self.times * arguments.length_of(self.source_datapipe, self)


@functional_datapipe("set_length")
class LengthSetter(IterDataPipe[T]):
    """States a length that the pipe cannot know. It neither checks nor cuts the stream.

    >>> from datapipes import IterableWrapper
    >>> len(IterableWrapper("a1b").filter(str.isalpha).set_length(2))
    2
    """

    _keeps_keys = True

    def __init__(self, source_datapipe: Iterable[T], length: int) -> None:
        self.source_datapipe = arguments.iterable("source_datapipe", source_datapipe)
        self.length = arguments.count("length", length, least=0)

    def __iter__(self) -> Iterator[T]:
        return combinators.Concat((self.source_datapipe,))

    def __len__(self) -> int:
        return self.length
