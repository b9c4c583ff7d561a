"""Drawing from several streams in turn or at random, until all have ended."""

from __future__ import annotations

import math
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from itertools import accumulate, islice
from random import Random
from typing import Any, TypeVar

from _native.pipes.restart_points import RestartPoints
from datapipes.bases.classes import Resumable, functional_datapipe
from datapipes.core import arguments, columns
from datapipes.core.pipe import is_pipe
from datapipes.core.sets import in_one_order
from datapipes.epoch.seeds import Seeds
from datapipes.epoch.upstream import NOTHING
from datapipes.epoch.value import ShardingError
from datapipes.iter.mapping import identity, unchanged
from datapipes.iter.shuffling import Shuffling
from datapipes.iter.wrapping import IterableWrapper
from datapipes.resuming import random_draws, repeatable
from datapipes.resuming.demand import Demand
from datapipes.resuming.expanding import expanding
from datapipes.resuming.place import Input, Place, Restart

T = TypeVar("T")
END: Any = object()


class Weights:
    """A mix's, by position. After a change, items that are made again still get the old ones."""

    def __init__(self, at: Place, now: Sequence[float]) -> None:
        self._now, self._earlier = list(now), list(at.get("earlier", ()))
        then, self._until = at.get("weights", (self._now, 0))
        if then != self._now:
            self._earlier.append([self._until, then])

    def at(self, position: int) -> tuple[Sequence[float], float]:
        """With the position up to which they hold."""
        found = ((weights, until) for until, weights in self._earlier if position < until)
        return next(found, (self._now, math.inf))

    def change_at(self, position: int) -> bool:
        return any(until == position for until, _ in self._earlier)

    def saved(self, first: int, reached: int) -> dict[str, Any]:
        earlier = [each for each in self._earlier if each[0] >= first]
        return {"weights": [self._now, max(reached, self._until)], "earlier": earlier or None}


class _Turns:
    """Whose turn it is: each input's in order, or one drawn by weight, until it has ended."""

    def __init__(self, at: Place, weights: Sequence[float], random: Random | None) -> None:
        count = len(weights)
        counts, self.alive, self.turn = at.get("extra", ([0] * count, range(count), 0))
        self.counts, self.alive, self.weights = (
            list(counts),
            tuple(self.alive),
            Weights(at, weights),
        )
        self.given = at.get("given", 0)
        draws = self.given + count - len(self.alive)
        self.random = random and random_draws.skip(random, 2 * draws).random

    def __iter__(self) -> Iterator[int]:
        while alive := self.alive:
            weights, until = self.weights.at(sum(self.counts))
            *bounds, total = accumulate(weights[each] for each in alive)
            while self.alive is alive and (until is math.inf or sum(self.counts) < until):
                if self.random:
                    yield alive[bisect(bounds, self.random() * total)]
                else:
                    self.turn = self.turn % len(alive) + 1
                    yield alive[self.turn - 1]

    def leave(self, number: int) -> None:
        self.alive, self.turn = tuple(each for each in self.alive if each != number), self.turn - 1


def interleaved(
    at: Place,
    sources: Sequence[Iterable[T]],
    weights: Sequence[float],
    random: Random | None,
    came: Any = None,
) -> Iterator[T]:
    turns, places = _Turns(at, weights, random), at.merged_inputs(sources)
    counts, upcoming = turns.counts, iter(turns)
    marks = RestartPoints(turns.given, 0, (tuple(counts), turns.alive, turns.turn))

    def mark(position: int) -> Restart:
        given, _, (counts, alive, turn) = marks.before(position)
        own = {"given": given, "extra": [list(counts), list(alive), turn]}
        own |= turns.weights.saved(given, marks.given) if random else {}
        return own, list(zip(places, counts, strict=True))

    # Up to the start, the turns follow from the inputs' lengths alone.
    asked, again = set(at.demand.wanted), []
    needed: list[list[int]] = [[] for _ in sources]
    while marks.given < at.demand.start:
        if counts[number := next(upcoming)] == places[number].length:
            turns.leave(number)
            continue
        if marks.given in asked:
            again.append(number)
            needed[number].append(counts[number])
        counts[number] += 1
        marks.given += 1
    inputs = [
        Input(source, place, Demand(wanted, count))
        for source, place, wanted, count in zip(sources, places, needed, counts, strict=True)
    ]

    def items() -> Iterator[T]:
        streams = list(map(iter, inputs))
        for number in again:
            yield next(streams[number])
        for number in upcoming:
            if (item := next(streams[number], END)) is END:
                if random and not counts[number]:
                    require_items(places[number], number)
                turns.leave(number)
                continue
            counts[number] += 1
            marks.given += 1
            marks.note((tuple(counts), turns.alive, turns.turn))
            if came is not None:
                came(number, item)
            yield item
        if came is not None:
            came.store()

    at.mark = mark
    return items()


def require_items(place: Place, number: int) -> None:
    """A source of a mix has yielded nothing here. That is fine if other readers have all of it."""
    upstream, epoch = place.upstream or NOTHING, place.epoch
    is_divided = epoch.deal or (upstream.partly_divided and epoch.job.is_shared)
    if epoch.old is not None or (is_divided and not upstream.endless and _has_read_any(place)):
        return
    name = f"source {number + 1} of the mix, {place.name},"
    if is_divided and _has_read_any(place):
        raise ShardingError(
            f"{name} has nothing for this worker or rank, so the mix would lose its weights. Give "
            "it as many files as there are readers, or put sharding_filter() after its samples."
        )
    raise ValueError(f"{name} is empty, so the mix would lose its weights")


def _has_read_any(place: Place) -> bool:
    return bool(place.length) or any(map(_has_read_any, place.inputs)) or place.shared is not None


@functional_datapipe("mux_longest")
class MultiplexerLongest(Resumable[T]):
    """One item from each pipe in turn, passing over those that have ended.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper("abc").mux_longest(IterableWrapper("X")))
    ['a', 'X', 'b', 'c']
    """

    _keeps_keys = _merges = _rearranges = True

    def __init__(self, *datapipes: Iterable[T]) -> None:
        self.datapipes = tuple(arguments.iterable("datapipes", pipe) for pipe in datapipes)

    def _open_pass(self, at: Place) -> Iterator[T]:
        return interleaved(at, self.datapipes, [1] * len(self.datapipes), None)

    def __len__(self) -> int:
        return sum(arguments.length_of(pipe, self) for pipe in self.datapipes)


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
    _takes_any_items = _holds_items = _opens_other_pipes = True
    _yields = "pieces"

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
        self.fn: Callable[..., Any] = unchanged(input_col) if fn is None else fn
        columns.check("fn", self.fn, input_col)
        self.input_col = input_col
        self.buffer_size = arguments.count("buffer_size", buffer_size)
        self._seeds = Seeds(seed)

    def _open_pass(self, at: Place) -> Iterator[T]:
        expand = columns.reading(self.fn, self.input_col)
        if not self._enabled:
            return expanding(at, self.datapipe, expand)
        random = at.random(self)
        if at.demand.start and at.epoch.old is None:
            expand = repeatable.expanding(expand, at.name)
        return at.run(
            self.datapipe, lambda rows, marks: self._mix(rows, marks, at, expand, random), ring=4
        )

    def __len__(self) -> int:
        rows = self.datapipe.iterable if type(self.datapipe) is IterableWrapper else None
        if self.fn is not identity or not isinstance(rows, Sized) or is_pipe(rows):
            raise arguments.no_length(self)
        return sum(map(len, map(columns.reading(identity, self.input_col), rows)))

    def _mix(
        self,
        rows: Iterator[Any],
        marks: RestartPoints,
        at: Place,
        expand: Callable[[Any], Any],
        random: Random,
    ) -> Iterator[T]:
        # The draws come in torchdata's order: a stream that has ended uses one up only at the end.
        saved, size = at.get("extra", {}), self.buffer_size
        random, bits = random_draws.counting(random, saved.get("words", 0))
        draw, origins, read = random.randrange, [*saved.get("held", ())], [*saved.get("read", ())]

        def opened(row: Any, origin: int) -> Iterator[T]:
            if is_pipe(result := expand(row)):
                result = Input(result, at.inner(result, origin, Place()), Demand())
            return iter(in_one_order(result))  # type: ignore[no-any-return]

        streams: list[Iterator[T]] = [
            islice(opened(row, origin), done, None)
            for done, origin, row in zip(read, origins, rows, strict=False)
        ]
        drawn, due = saved["drawn"] if saved else draw(size), marks.given + size
        for row in rows:
            if len(streams) == size:
                while True:
                    if marks.given >= due:
                        now = {"held": [*origins], "read": [*read], "drawn": drawn}
                        marks.note(now | {"words": bits.words}, held=1)
                        due = marks.given + size
                    if (item := next(streams[drawn], END)) is END:
                        break
                    read[drawn] += 1
                    yield item
                    drawn = draw(size)
                del streams[drawn], origins[drawn], read[drawn]
            streams.append(opened(row, marks.taken - 1))
            origins.append(marks.taken - 1)
            read.append(0)
        while streams:
            drawn = draw(len(streams))
            if (item := next(streams[drawn], END)) is END:
                del streams[drawn]
            else:
                yield item
