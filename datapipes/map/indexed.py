"""Pipes that are read by index."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from _native.pipes import lookups
from datapipes.bases.classes import DataChunk, MapDataPipe, functional_datapipe
from datapipes.core import arguments, as_datasets
from datapipes.iter.batching import batch_count
from datapipes.iter.mapping import identity
from datapipes.iter.wrapping import protective_copy

T = TypeVar("T")


def indexable(name: str, value: T) -> T:
    method = getattr(type(value), "__getitem__", None)
    if method is None or as_datasets.is_placeholder(method):
        raise TypeError(f"{name} must support indexing, which {type(value).__name__} does not")
    return value


def _sized(datapipes: tuple[Any, ...]) -> tuple[Any, ...]:
    for pipe in arguments.pipes("datapipes", datapipes, MapDataPipe):
        if not hasattr(type(pipe), "__len__"):
            raise TypeError(f"datapipes must all have a length; {type(pipe).__name__} has none")
    return datapipes


class SequenceWrapper(MapDataPipe[T]):
    """Makes a sequence or mapping a pipe, over a deep copy unless `deepcopy=False`.

    >>> SequenceWrapper({"a": 1})["a"]
    1
    """

    def __init__(self, sequence: Sequence[T] | Mapping[Any, T], deepcopy: bool = True) -> None:
        indexable("sequence", sequence)
        self.sequence = protective_copy(sequence) if deepcopy else sequence

    __getitem__ = lookups.of_sequence

    def __len__(self) -> int:
        return len(self.sequence)


@functional_datapipe("map")
class Mapper(MapDataPipe[T]):
    """Applies `fn` to each item as it is looked up.

    >>> SequenceWrapper([4, 5]).map(str)[1]
    '5'
    """

    _function_attribute = "fn"

    def __init__(self, datapipe: MapDataPipe[Any], fn: Callable[[Any], Any] = identity) -> None:
        self.datapipe = indexable("datapipe", datapipe)
        self.fn = arguments.function("fn", fn, takes=1)

    __getitem__ = lookups.mapped

    def __len__(self) -> int:
        return arguments.length_of(self.datapipe, self)


@functional_datapipe("batch")
class Batcher(MapDataPipe[DataChunk[T]]):
    """Item `i` is the `i`th run of `batch_size` items. The last may be short, unless `drop_last`.

    >>> SequenceWrapper(range(5)).batch(2)[2]
    [4]
    """

    def __init__(
        self,
        datapipe: MapDataPipe[T],
        batch_size: int,
        drop_last: bool = False,
        wrapper_class: Callable[[list[T]], Any] = DataChunk,
    ) -> None:
        self.datapipe = indexable("datapipe", datapipe)
        self.batch_size = arguments.count("batch_size", batch_size)
        self.drop_last = drop_last
        self.wrapper_class = arguments.function("wrapper_class", wrapper_class)

    __getitem__ = lookups.batch

    def __len__(self) -> int:
        items = arguments.length_of(self.datapipe, self)
        return batch_count(items, self.batch_size, self.drop_last)


@functional_datapipe("concat")
class Concater(MapDataPipe[T]):
    """The pipes end to end.

    >>> SequenceWrapper("ab").concat(SequenceWrapper("cd"))[2]
    'c'
    """

    def __init__(self, *datapipes: MapDataPipe[T]) -> None:
        self.datapipes = _sized(datapipes)

    __getitem__ = lookups.concatenated

    def __len__(self) -> int:
        return sum(map(len, self.datapipes))


@functional_datapipe("zip")
class Zipper(MapDataPipe[tuple[Any, ...]]):
    """Item `i` is a tuple of each pipe's item `i`.

    >>> SequenceWrapper("ab").zip(SequenceWrapper(range(9)))[1]
    ('b', 1)
    """

    def __init__(self, *datapipes: MapDataPipe[Any]) -> None:
        self.datapipes = _sized(datapipes)

    __getitem__ = lookups.zipped

    def __len__(self) -> int:
        return min(map(len, self.datapipes))
