"""Random order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from _native import combinators
from datapipes import arguments
from datapipes.base import IterDataPipe, functional_datapipe
from datapipes.iter.batching import UnBatcher
from datapipes.seeds import EpochSeeds

if TYPE_CHECKING:
    from typing_extensions import Self

T = TypeVar("T")


class Shuffling(IterDataPipe[T]):
    """The switches that every shuffling pipe has. A subclass sets `_seeds`."""

    _seeds: EpochSeeds
    _enabled = True

    def set_shuffle(self, shuffle: bool = True) -> Self:
        self._enabled = shuffle
        return self

    def set_seed(self, seed: int) -> Self:
        """Start again from the first epoch of `seed`."""
        self._seeds.reseed(seed)
        return self


@functional_datapipe("shuffle")
class Shuffler(Shuffling[T]):
    """Shuffles within a buffer, in a new order each epoch. A `seed` makes the epochs repeatable.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper(range(5)).shuffle(seed=7))
    [2, 1, 3, 0, 4]

    Every worker and rank draws the same order, so `sharding_filter` may follow.
    """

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
        self._seeds = EpochSeeds(seed)

    def __iter__(self) -> Iterator[T]:
        if not self._enabled:
            return combinators.Concat((self.datapipe,))
        random = self._seeds.next_random(self)
        return combinators.Shuffle(self.datapipe, self.buffer_size, random.getrandbits)

    def __len__(self) -> int:
        return arguments.length_of(self.datapipe, self)
