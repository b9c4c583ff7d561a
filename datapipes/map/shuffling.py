"""A map-style pipe, iterated in random order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from _native.pipes import combinators
from datapipes.bases.classes import MapDataPipe
from datapipes.core import arguments
from datapipes.epoch.seeds import Seeds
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

    _keeps_keys = _rearranges = True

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
        self._seeds = Seeds(seed)

    def _open_pass(self, at: Place) -> Iterator[T]:
        order = self.indices
        if (deal := at.epoch.deal) is not None:
            total, deal = deal.share.total, deal._replace(rotates=True)
            full = len(order) // total
            mine = (block * total + deal.pick(block, block < full) for block in range(full + 1))
            order = [order[at] for at in mine if at < len(order)]
        if self._enabled:
            order = at.random(self).sample(order, len(order))[::-1]
        return combinators.Map(at.pick(order), self.datapipe.__getitem__)

    def _count(self, limit: int) -> int:
        return len(self.indices)

    def __len__(self) -> int:
        return len(self.indices)


MapDataPipe.register_datapipe_as_function("shuffle", Shuffler)
