"""A mix of sources by weight."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from _native.pipes.restart_points import RestartPoints
from _native.stages import running, tallies
from datapipes.bases.classes import Resumable
from datapipes.core import arguments
from datapipes.core.graph import registered
from datapipes.epoch.seeds import Seeds
from datapipes.iter.interleaving import END, Weights, interleaved, require_items
from datapipes.resuming import repeatable
from datapipes.resuming.demand import Demand
from datapipes.resuming.place import Input, Place, Restart
from instrument.base.topology import MIX

T = TypeVar("T")
STORE_EVERY = 64  # items, once there have been so many
_SIZED = (str, list, bytes)


class SampleMultiplexer(Resumable[T]):
    """Takes each item from a pipe drawn by weight, until all have ended.

    >>> from datapipes import IterableWrapper
    >>> list(SampleMultiplexer({IterableWrapper("abc"): 3, IterableWrapper("XY"): 1}, seed=0))
    ['X', 'Y', 'a', 'b', 'c']

    The order is new each epoch. To hold the proportions to the end, `cycle` the pipes. An empty
    one is an error.

    With `size`, such as `len` for tokens, the weights are shares of that and not of the items.
    Nothing is drawn then: the next item comes from the pipe that is furthest behind its share.

    >>> long, short = IterableWrapper(["ABC", "DEF"]), IterableWrapper("uvwxyz")
    >>> list(SampleMultiplexer({long: 1, short: 1}, size=len))
    ['ABC', 'u', 'v', 'w', 'DEF', 'x', 'y', 'z']
    """

    _keeps_keys = _merges = _rearranges = True

    def __init__(
        self,
        pipes_to_weights_dict: Mapping[Any, float],
        seed: int | None = None,
        *,
        size: Callable[[T], float] | None = None,
    ) -> None:
        name, given = "pipes_to_weights_dict", pipes_to_weights_dict
        if not isinstance(given, Mapping):
            raise TypeError(f"{name} must be a dict, not {type(given).__name__}")
        self.datapipes = tuple(arguments.iterable(f"each key of {name}", pipe) for pipe in given)
        self.weights = tuple(
            arguments.amount(f"a weight in {name}", value) for value in given.values()
        )
        if not given or 0 in self.weights:
            raise ValueError(f"{name} must hold at least one pipe, and no weight of 0")
        if size is not None and not callable(size):
            raise TypeError(f"size must be a function, such as len, not {size!r}")
        self.size, self._seeds = size, Seeds(seed)

    def _open_pass(self, at: Place) -> Iterator[T]:
        came = _Came(self)
        if self.size is not None:
            return self._by_size(at, self.size, came)
        return interleaved(at, self.datapipes, self.weights, at.random(self), came)

    def _is_random(self) -> bool:
        return True

    def __len__(self) -> int:
        return sum(arguments.length_of(pipe, self) for pipe in self.datapipes)

    def _by_size(self, at: Place, size: Callable[[T], float], came: _Came) -> Iterator[T]:
        places = at.merged_inputs(self.datapipes)
        weights = Weights(at, [each / sum(self.weights) for each in self.weights])
        zeros = [0] * len(places)
        counts, ahead = map(list, at.get("extra", (zeros, zeros)))  # None once a source has ended
        marks = RestartPoints(at.get("given", 0), 0, (tuple(counts), tuple(ahead)))
        inputs = map(Input, self.datapipes, places, (Demand((), count) for count in counts))
        sources, reached = list(inputs), at.get("reached_at", [-1])

        def mark(position: int) -> Restart:
            given, _, then = marks.before(position)
            own = {"given": given, "extra": [*map(list, then)], **weights.saved(given, marks.given)}
            last, _, (now, _) = marks.before(marks.given)
            own["reached_at"] = max([last, *now], reached)
            return own, list(zip(places, then[0], strict=True))

        def items() -> Iterator[T]:
            streams = list(map(iter, sources))
            while behind := [(each, n) for n, each in enumerate(ahead) if each is not None]:
                if weights.change_at(marks.given):  # nothing is owed any more
                    ahead[:], behind = (each and 0 for each in ahead), [(0, behind[0][1])]
                if (item := next(streams[number := min(behind)[1]], END)) is END:
                    if not counts[number]:
                        require_items(places[number], number)
                    ahead[number] = None
                    continue
                amount = arguments.amount("the size of an item", size(item))
                ahead[number] += amount / weights.at(marks.given)[0][number]
                counts[number] += 1
                marks.given += 1
                if marks.given == reached[0] and counts != reached[1:]:
                    raise repeatable.changed_at_random(at.name)
                if marks.given > at.demand.start:
                    came(number, item, amount)
                marks.note((tuple(counts), tuple(ahead)))
                yield item
            came.store()

        at.mark = mark
        return at.select(items(), marks.given)


class _Came:
    """Counts each source's items and their size, for the report."""

    def __init__(self, mix: SampleMultiplexer[Any]) -> None:
        self._stage, self._has_size = registered(mix), mix.size is not None
        self._counts = [[0, 0.0] for _ in mix.datapipes]
        self._items = 0

    def __call__(self, number: int, item: Any, size: float | None = None) -> None:
        if running.is_recording():
            counts = self._counts[number]
            counts[0] += 1
            counts[1] += _length_of(item) if size is None else size
            self._items += 1
            if self._items < STORE_EVERY or not self._items % STORE_EVERY:
                self.store()

    def store(self) -> None:
        for number, (items, size) in enumerate(self._counts):
            if items or self._items == 1:
                numbers = [int(items), min(round(size), 1 << 40), self._has_size]
                tallies.add(self._stage, f"{MIX}{number}", numbers)
                self._counts[number] = [0, 0.0]


def _length_of(item: Any) -> int:
    """Of a text or of tokens, also within a record. It runs none of the user's code."""
    if type(item) is dict:
        return max((len(each) for each in item.values() if type(each) in _SIZED), default=0)
    return len(item) if type(item) in _SIZED else 0
