"""What stands in for torch's base class and samplers where torch is not installed."""

from __future__ import annotations

import multiprocessing
import random
from collections.abc import Iterator
from itertools import islice
from typing import Any, Generic, TypeVar

from datapipes.core.pipe import is_pipe
from datapipes.iter.batching import batch_count
from datapipes.iter.collating import collate_arrays
from datapipes.iter.mapping import identity

T_co = TypeVar("T_co", covariant=True)


def is_iterable(dataset: Any) -> bool:
    return not dataset._is_indexed if is_pipe(dataset) else not hasattr(dataset, "__getitem__")


class SequentialSampler:
    def __init__(self, dataset: Any) -> None:
        self.data_source = dataset

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(SequentialSampler):
    def __iter__(self) -> Iterator[int]:
        yield from random.Random(random.getrandbits(64)).sample(range(len(self)), len(self))


class BatchSampler:
    def __init__(self, sampler: Any, batch_size: int, drop_last: bool) -> None:
        if type(batch_size) is not int or batch_size < 1:
            raise ValueError(f"batch_size must be a positive integer, not {batch_size!r}")
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __iter__(self) -> Iterator[list[Any]]:
        indices, fewest = iter(self.sampler), self.batch_size if self.drop_last else 1
        while len(batch := list(islice(indices, self.batch_size))) >= fewest:
            yield batch

    def __len__(self) -> int:
        return batch_count(len(self.sampler), self.batch_size, self.drop_last)


class DataLoader(Generic[T_co]):
    def __init__(
        self,
        dataset: Any,
        batch_size: int | None,
        shuffle: bool | None,
        sampler: Any,
        batch_sampler: Any,
        collate_fn: Any,
        drop_last: bool,
        multiprocessing_context: Any,
        **others: Any,
    ) -> None:
        if is_pipe(dataset) and is_iterable(dataset) and shuffle:
            dataset, shuffle = dataset.shuffle(), None
        has_order = shuffle or sampler is not None
        if is_iterable(dataset) and (has_order or batch_sampler is not None):
            raise ValueError("an iterable dataset takes no shuffle, sampler or batch_sampler")
        if shuffle and sampler is not None:
            raise ValueError("give either shuffle or a sampler")
        if batch_sampler is not None and (has_order or batch_size != 1 or drop_last):
            raise ValueError("a batch_sampler takes no batch_size, shuffle, sampler or drop_last")
        if batch_size is None and drop_last:
            raise ValueError("drop_last needs a batch_size")
        if others["num_workers"] < 0 or others["timeout"] < 0:
            raise ValueError("num_workers and timeout must not be negative")
        if others["generator"] is not None:
            raise ValueError("generator needs torch: pass seed")
        if sampler is None:
            sampler = (RandomSampler if shuffle else SequentialSampler)(dataset)
        if batch_sampler is not None:
            batch_size = None
        elif batch_size is not None:
            batch_sampler = BatchSampler(sampler, batch_size, drop_last)
        if isinstance(multiprocessing_context, str):
            multiprocessing_context = multiprocessing.get_context(multiprocessing_context)
        self.dataset, self.batch_size, self.drop_last = dataset, batch_size, drop_last
        self.sampler, self.batch_sampler = sampler, batch_sampler
        self.collate_fn = collate_fn or (identity if batch_sampler is None else collate_arrays)
        self.multiprocessing_context = multiprocessing_context
        vars(self).update(others)

    def __len__(self) -> int:
        if is_iterable(self.dataset):
            return batch_count(len(self.dataset), self.batch_size or 1, self.drop_last)
        return len(self.sampler if self.batch_sampler is None else self.batch_sampler)
