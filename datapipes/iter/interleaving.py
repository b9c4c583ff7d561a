"""Drawing from several streams in turn or at random, until all have ended."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from itertools import accumulate
from typing import Any, TypeVar

from _native import combinators
from datapipes import arguments, columns
from datapipes.base import IterDataPipe, functional_datapipe
from datapipes.iter.mapping import identity
from datapipes.iter.shuffling import Shuffling
from datapipes.iter.wrapping import IterableWrapper
from datapipes.pipe import is_pipe
from datapipes.seeds import EpochSeeds

T = TypeVar("T")
_END: Any = object()


@functional_datapipe("mux_longest")
class MultiplexerLongest(IterDataPipe[T]):
    """One item from each pipe in turn, passing over those that have ended.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper("abc").mux_longest(IterableWrapper("X")))
    ['a', 'X', 'b', 'c']
    """

    _keeps_keys = _merges = True

    def __init__(self, *datapipes: Iterable[T]) -> None:
        self.datapipes = tuple(arguments.iterable("datapipes", pipe) for pipe in datapipes)

    def __iter__(self) -> Iterator[T]:
        from more_itertools import roundrobin

        return combinators.Wrap(lambda: roundrobin(*map(iter, self.datapipes)))

    def __len__(self) -> int:
        return sum(arguments.length_of(pipe, self) for pipe in self.datapipes)


class SampleMultiplexer(IterDataPipe[T]):
    """Takes each item from a pipe drawn by weight, until all have ended.

    >>> from datapipes import IterableWrapper
    >>> list(SampleMultiplexer({IterableWrapper("abc"): 3, IterableWrapper("XY"): 1}, seed=0))
    ['X', 'Y', 'a', 'b', 'c']

    The order is new each epoch, and the same in every worker and rank. To hold the proportions
    to the end, `cycle` the pipes.
    """

    _keeps_keys = _merges = True

    def __init__(self, pipes_to_weights_dict: Mapping[Any, float], seed: int | None = None) -> None:
        name, given = "pipes_to_weights_dict", pipes_to_weights_dict
        if not isinstance(given, Mapping):
            raise TypeError(f"{name} must be a dict, not {type(given).__name__}")
        self.datapipes = tuple(arguments.iterable(f"each key of {name}", pipe) for pipe in given)
        self.weights = tuple(
            arguments.amount(f"a weight in {name}", value) for value in given.values()
        )
        if not given or 0 in self.weights:
            raise ValueError(f"{name} must hold at least one pipe, and no weight of 0")
        self._seeds = EpochSeeds(seed)

    def __iter__(self) -> Iterator[T]:
        return self._mix(self._seeds.next_random(self).random)

    def __len__(self) -> int:
        return sum(arguments.length_of(pipe, self) for pipe in self.datapipes)

    def _mix(self, random: Callable[[], float]) -> Iterator[T]:
        streams, weights = list(map(iter, self.datapipes)), list(self.weights)
        while streams:
            *bounds, total = accumulate(weights)
            while True:
                drawn = bisect(bounds, random() * total)
                if (item := next(streams[drawn], _END)) is _END:
                    break
                yield item
            del streams[drawn], weights[drawn]


@functional_datapipe("shuffled_flatmap")
class ShuffledFlatMapper(Shuffling[T]):
    """`flatmap` that keeps `buffer_size` of `fn`'s results open, and draws from them at random.

    >>> from datapipes import IterableWrapper
    >>> "".join(IterableWrapper(["abc", "XYZ"]).shuffled_flatmap(seed=4))
    'XaYZbc'

    The items of one result stay in order. There is a `len()` only where it needs no pass over
    the source: with no `fn`, on a wrapped collection.
    """

    _function_attribute = "fn"

    def __init__(
        self,
        datapipe: Iterable[Any],
        fn: Callable[..., Iterable[T]] | None = None,
        input_col: Any = None,
        buffer_size: int = 100,
        *,
        seed: int | None = None,
    ) -> None:
        self.datapipe = arguments.iterable("datapipe", datapipe)
        self.fn: Callable[..., Any] = identity if fn is None else fn
        if fn is None and isinstance(input_col, list | tuple) and len(input_col) > 1:
            self.fn = _as_tuple
        columns.check("fn", self.fn, input_col)
        self.input_col = input_col
        self.buffer_size = arguments.count("buffer_size", buffer_size)
        self._seeds = EpochSeeds(seed)

    def __iter__(self) -> Iterator[T]:
        expand = columns.reading(self.fn, self.input_col)
        if not self._enabled:
            return combinators.Expand(self.datapipe, expand, False)
        return self._mix(expand, self._seeds.next_random(self).randrange)

    def __len__(self) -> int:
        rows = self.datapipe.iterable if type(self.datapipe) is IterableWrapper else None
        if self.fn is not identity or not isinstance(rows, Sized) or is_pipe(rows):
            raise arguments.no_length(self)
        return sum(map(len, map(columns.reading(identity, self.input_col), rows)))

    def _mix(self, expand: Callable[[Any], Any], draw: Callable[[int], int]) -> Iterator[T]:
        # The draws come in torchdata's order: a stream that has ended uses one up only at the end.
        streams: list[Iterator[T]] = []
        drawn = draw(self.buffer_size)
        for row in self.datapipe:
            if len(streams) == self.buffer_size:
                while (item := next(streams[drawn], _END)) is not _END:
                    yield item
                    drawn = draw(self.buffer_size)
                del streams[drawn]
            streams.append(iter(expand(row)))
        while streams:
            drawn = draw(len(streams))
            if (item := next(streams[drawn], _END)) is _END:
                del streams[drawn]
            else:
                yield item


def _as_tuple(*fields: Any) -> tuple[Any, ...]:
    return fields
