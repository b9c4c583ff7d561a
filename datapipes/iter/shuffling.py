"""Random order."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, repeat
from typing import TYPE_CHECKING, Any, TypeVar

from _native.pipes import combinators
from _native.pipes.restart_points import RestartPoints
from _native.pipes.shuffling import Shuffle
from datapipes.bases.classes import Resumable, functional_datapipe
from datapipes.core import arguments
from datapipes.core.graph import streams_of
from datapipes.core.pipe import is_pipe
from datapipes.epoch.seeds import Seeds
from datapipes.iter.batching import UnBatcher
from datapipes.resuming import random_draws
from datapipes.resuming.demand import Demand
from datapipes.resuming.place import Input, Place, Restart

if TYPE_CHECKING:
    from typing_extensions import Self

    from datapipes.resuming.holdings import Holdings

T = TypeVar("T")
FEWEST_HELD = 16  # a smaller buffer is refilled quickly anyway


class Shuffling(Resumable[T]):
    """The switches that every shuffling pipe has. A subclass sets `_seeds`."""

    _seeds: Seeds
    _enabled = True

    def set_shuffle(self, shuffle: bool = True) -> Self:
        self._enabled = shuffle
        return self

    def set_seed(self, seed: int) -> Self:
        """Start again from the first epoch of `seed`."""
        self._seeds.restart(seed)
        return self

    def _is_random(self) -> bool:
        return self._enabled

    def _other_settings(self) -> dict[str, Any]:
        return {"set_shuffle": self._enabled}


@functional_datapipe("shuffle")
class Shuffler(Shuffling[T]):
    """Shuffles within a buffer, in a new order each epoch. A `seed` makes the epochs repeatable.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper(range(5)).shuffle(seed=7))
    [2, 1, 3, 0, 4]

    `sharding_filter` may follow it or come before it.
    """

    _rearranges = _leaves_items_alone = _holds_items = _passes_failures = True

    def __init__(
        self,
        datapipe: Iterable[Any],
        *,
        buffer_size: int = 10000,
        unbatch_level: int = 0,
        seed: int | None = None,
    ) -> None:
        arguments.iterable("datapipe", datapipe)
        self.datapipe = datapipe if unbatch_level == 0 else UnBatcher(datapipe, unbatch_level)
        self.buffer_size = arguments.count("buffer_size", buffer_size)
        self._seeds = Seeds(seed)

    def _open_pass(self, at: Place) -> Iterator[T]:
        if not self._enabled:
            return combinators.Concat((at.input(self.datapipe),))
        size, before = self.buffer_size, at.next_input()
        oldest = RestartPoints(at.get("given", 0), at.get("oldest", 0), ring=8)
        draws = RestartPoints(at.get("drawn", 0), at.get("words", 0), ring=8)

        holdings = before.holdings = self._holdings(at)
        keep = holdings.keep if holdings else None

        def mark(position: int) -> Restart:
            """From the draws alone it follows which inputs the buffer holds."""
            given, earliest, _ = oldest.before(position)
            drawn, words, _ = draws.before(earliest - size)
            own = {"given": given, "oldest": earliest, "drawn": drawn, "words": words}
            return own | {"starts": holdings and holdings.for_state(position)}, [(before, earliest)]

        at.mark = mark
        random = random_draws.skip(at.random(self), draws.taken)
        if not at.demand.start:
            items = Input(self.datapipe, before, Demand())
            return Shuffle(items, size, random.getrandbits, oldest, draws, keep)
        again, buffer, words = _rehearse(at.demand, size, before.length, random.getrandbits, draws)
        taken = min(at.demand.start + size, _or_endless(before.length))
        needed = sorted([*again, *buffer])

        def refill() -> Iterator[T]:
            items = iter(source)
            read = dict(zip(needed, items, strict=False))
            rest = Shuffle(items, size, random.getrandbits, oldest, draws, keep)
            rest.go_on(map(read.pop, buffer), buffer, at.demand.start, taken, words)
            return chain(map(read.pop, again), rest)

        source = Input(self.datapipe, before, Demand(needed, taken))
        return combinators.Wrap(refill)

    def _holdings(self, at: Place) -> Holdings | None:
        source: Any = self.datapipe
        while is_pipe(source) and source._one_for_one and len(streams := streams_of(source)) == 1:
            [source] = streams
        if not (is_pipe(source) and source._notes_holdings) or self.buffer_size < FEWEST_HELD:
            return None
        from datapipes.resuming.holdings import Holdings

        return Holdings(at.get("starts"))

    def __len__(self) -> int:
        return arguments.length_of(self.datapipe, self)


def _or_endless(length: int | None) -> int:
    return sys.maxsize if length is None else length


def _rehearse(
    demand: Demand, size: int, length: int | None, bits: Callable[[int], int], draws: RestartPoints
) -> tuple[list[int], list[int], int]:
    """Shuffles positions in place of items, from a point so early that none from before is left.

    Returns the origins of the wanted items, those of the buffer at the start, and the words used.
    """
    given = draws.given
    known = given + size if given else 0
    shuffle = Shuffle(range(known, _or_endless(length)), size, bits)
    shuffle.go_on(repeat(-1, size if given else 0), repeat(0), given, known, draws.taken)
    origins = list(islice(shuffle, demand.start - given))
    return [origins[each - given] for each in demand.wanted], list(shuffle.buffer), shuffle.words
