"""Making batches and taking them apart."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from _native.pipes import combinators
from datapipes.bases.classes import DataChunk, Resumable, functional_datapipe
from datapipes.core import arguments
from datapipes.resuming.place import Place

T = TypeVar("T")


def batch_count(items: int, batch_size: int, drop_last: bool) -> int:
    return items // batch_size if drop_last else -(-items // batch_size)


@functional_datapipe("batch")
class Batcher(Resumable[DataChunk[T]]):
    """Gathers `batch_size` items at a time. The last batch may be short, unless `drop_last`.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper(range(5)).batch(2))
    [[0, 1], [2, 3], [4]]
    """

    _yields = "batches"

    def __init__(
        self,
        datapipe: Iterable[T],
        batch_size: int,
        drop_last: bool = False,
        wrapper_class: Callable[[list[T]], Any] = DataChunk,
    ) -> None:
        self.datapipe = arguments.iterable("datapipe", datapipe)
        self.batch_size = arguments.count("batch_size", batch_size)
        self.drop_last = drop_last
        self.wrapper_class = arguments.function("wrapper_class", wrapper_class)

    def _open_pass(self, at: Place) -> Iterator[DataChunk[T]]:
        items = at.batches(self.datapipe, self.batch_size)
        return combinators.Batch(items, self.batch_size, self.drop_last, self.wrapper_class)

    def _counts_items(self) -> bool:
        return self.drop_last

    def __len__(self) -> int:
        items = arguments.length_of(self.datapipe, self)
        return batch_count(items, self.batch_size, self.drop_last)


@functional_datapipe("unbatch")
class UnBatcher(Resumable[Any]):
    """Opens `unbatch_level` levels of lists, or every level with -1.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper([[0, [1]], [2]]).unbatch())
    [0, [1], 2]
    """

    _takes_any_items = _holds_items = True

    def __init__(self, datapipe: Iterable[Any], unbatch_level: int = 1) -> None:
        self.datapipe = arguments.iterable("datapipe", datapipe)
        self.unbatch_level = arguments.count("unbatch_level", unbatch_level, least=-1)

    def _open_pass(self, at: Place) -> Iterator[Any]:
        items, marks = at.follow(self.datapipe)
        if at.upstream is not None and at.upstream.mapped:
            from datapipes.resuming.last_inputs import LastInput

            items = combinators.Map(items, LastInput(at, items.place.demand.positions()))  # type: ignore[assignment]
        return at.select(combinators.Unbatch(items, self.unbatch_level, marks), marks.given)
