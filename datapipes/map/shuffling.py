"""A map-style pipe, iterated in random order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from _native.pipes import combinators
from datapipes.bases.classes import MapDataPipe
from datapipes.core import arguments
from datapipes.epoch.seeds import EpochSeeds
from datapipes.iter.shuffling import Shuffling
from datapipes.map.indexed import indexable
from datapipes.resuming.place import Place

T = TypeVar("T")


class Shuffler(Shuffling[T]):
    """Iterates over `indices`, by default all, in a new order each epoch.

    >>> from datapipes import SequenceWrapper
    >>> list(SequenceWrapper("abc").shuffle(seed=1))
    ['b', 'c', 'a']
    """

    _keeps_keys = True

    def __init__(
        self,
        datapipe: MapDataPipe[T],
        *,
        indices: Sequence[Any] | None = None,
        seed: int | None = None,
    ) -> None:
        self.datapipe = indexable("datapipe", datapipe)
        self.indices = (
            range(arguments.length_of(datapipe, self))
            if indices is None
            else list(arguments.iterable("indices", indices))
        )
        self._seeds = EpochSeeds(seed)

    def _open_pass(self, at: Place) -> Iterator[T]:
        order = self.indices
        if self._enabled:
            order = self._seeds.next_random(self).sample(order, len(order))[::-1]
        return combinators.Map(at.pick(order), self.datapipe.__getitem__)

    def __len__(self) -> int:
        return len(self.indices)


MapDataPipe.register_datapipe_as_function("shuffle", Shuffler)
