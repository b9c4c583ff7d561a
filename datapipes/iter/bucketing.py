"""Batches of items that are alike in size, so that they need little padding."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, repeat
from typing import TYPE_CHECKING, Any, TypeVar

from _native.pipes import combinators
from _native.pipes.restart_points import RestartPoints
from _native.pipes.shuffling import Shuffle
from datapipes.bases.classes import DataChunk, Resumable, functional_datapipe
from datapipes.core import arguments
from datapipes.epoch.seeds import Seeds
from datapipes.iter.batching import batch_count
from datapipes.iter.mapping import identity
from datapipes.iter.shuffling import Shuffling
from datapipes.resuming import random_draws, repeatable
from datapipes.resuming.place import Place

if TYPE_CHECKING:
    from random import Random

T = TypeVar("T")


@functional_datapipe("in_batch_shuffle")
class InBatchShuffler(Shuffling[DataChunk[T]]):
    """Shuffles the items within each batch, with seeds as in `shuffle`.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper(range(6)).batch(3).in_batch_shuffle(seed=0))
    [[1, 2, 0], [4, 5, 3]]
    """

    _keeps_keys = _one_for_one = True

    def __init__(self, datapipe: Iterable[Sequence[T]], *, seed: int | None = None) -> None:
        self.datapipe = arguments.iterable("datapipe", datapipe)
        self._seeds = Seeds(seed)

    def _open_pass(self, at: Place) -> Iterator[DataChunk[T]]:
        if not self._enabled:
            return combinators.Map(at.input(self.datapipe), identity)
        random, bits = random_draws.counting(at.random(self), at.get("extra", 0))

        def shuffled(batches: Iterator[Any], marks: RestartPoints) -> Iterator[DataChunk[T]]:
            for batch in batches:
                batch = DataChunk(random.sample(batch, len(batch)))
                marks.note(bits.words, ahead=1)
                yield batch

        return at.run(self.datapipe, shuffled)

    def __len__(self) -> int:
        return arguments.length_of(self.datapipe, self)


@functional_datapipe("bucketbatch")
class BucketBatcher(Shuffling[DataChunk[T]]):
    """Sorts buckets of `batch_num` batches' worth of items, then cuts them into batches.

    >>> from datapipes import IterableWrapper
    >>> words = IterableWrapper(["aaa", "b", "cccc", "dd"])
    >>> list(words.bucketbatch(2, sort_key=lambda bucket: sorted(bucket, key=len)))
    [['b', 'dd'], ['aaa', 'cccc']]

    `sort_key` takes a whole bucket and returns it sorted. With none, or with a `bucket_num` above
    1, the items are first shuffled, `bucket_num` buckets at a time. Sorted batches are then
    shuffled in runs of `bucket_num`. Without `use_in_batch_shuffle`, both shuffles use a sliding
    buffer, and that of the batches has as many places as a bucket.
    """

    _function_attribute = "sort_key"
    _yields = "batches"
    _holds_items = True

    def __init__(
        self,
        datapipe: Iterable[T],
        batch_size: int,
        drop_last: bool = False,
        batch_num: int = 100,
        bucket_num: int = 1,
        sort_key: Callable[[Any], Iterable[T]] | None = None,
        use_in_batch_shuffle: bool = True,
        *,
        seed: int | None = None,
    ) -> None:
        self.datapipe = arguments.iterable("datapipe", datapipe)
        self.batch_size = arguments.count("batch_size", batch_size)
        self.batch_num = arguments.count("batch_num", batch_num)
        self.bucket_num = arguments.count("bucket_num", bucket_num)
        self.sort_key = None if sort_key is None else arguments.function("sort_key", sort_key, 1)
        self.drop_last, self.use_in_batch_shuffle = drop_last, use_in_batch_shuffle
        self._seeds = Seeds(seed)

    def _open_pass(self, at: Place) -> Iterator[DataChunk[T]]:
        random = bits = None
        if self._enabled:
            random, bits = random_draws.counting(at.random(self), at.get("extra", 0))
        size = self.batch_size * (self.batch_num if random or self.sort_key else 1)
        size *= self.bucket_num if random else 1

        def runs(items: Iterator[T], marks: RestartPoints) -> Iterator[list[T]]:
            """Between runs nothing is held back, unless `sort_key` has dropped items."""
            while True:
                if marks.given * self.batch_size == marks.taken:
                    marks.note(bits and bits.words)
                yield (run := list(islice(items, size)))
                if len(run) < size:
                    return

        def batches(items: Iterator[T], marks: RestartPoints) -> Iterator[DataChunk[T]]:
            slides = random and not self.use_in_batch_shuffle
            items = items if slides else chain.from_iterable(runs(items, marks))
            is_checked = self.sort_key is not None and at.upstream and at.upstream.mapped
            return self._batches(items, random, self._checked(at, marks) if is_checked else None)

        return at.run(self.datapipe, batches)

    def _checked(self, at: Place, marks: RestartPoints) -> Callable[[Any], Any]:
        """`sort_key`, which on a replay must give the latest buckets the orders that they had."""
        orders = at.facts = dict(at.get("facts", {}))
        sort_key: Any = self.sort_key
        runs: Counter[int] = Counter()

        def sort(bucket: Any) -> list[Any]:
            places = {id(item): place for place, item in enumerate(bucket)}
            ordered = list(sort_key(bucket))
            order = hash(tuple(map(places.get, map(id, ordered), repeat(-1)))) & 0xFFFF
            if (taken := marks.taken) not in runs:
                runs.clear()
            runs[taken] += 1
            if orders.setdefault(f"{taken} {runs[taken]}", order) != order:
                raise repeatable.changed_at_random(at.name)
            if len(orders) > 4 * self.bucket_num:
                del orders[min(orders, key=lambda key: int(key.split()[0]))]
            return ordered

        return sort

    def _batches(
        self, items: Iterable[T], random: Random | None, sort: Callable[[Any], Any] | None
    ) -> Iterator[DataChunk[T]]:
        bucket_size = self.batch_size * self.batch_num
        if random and (self.sort_key is None or self.bucket_num > 1):
            items = self._shuffled(items, bucket_size * self.bucket_num, random)
        if self.sort_key is not None:
            items = _by_runs(items, bucket_size, sort or self.sort_key)
        batches = combinators.Batch(items, self.batch_size, self.drop_last, DataChunk)
        if random and self.sort_key is not None:
            size = self.bucket_num if self.use_in_batch_shuffle else bucket_size
            return self._shuffled(batches, size, random)
        return batches

    def __len__(self) -> int:
        if self.sort_key is not None:  # it may drop items
            raise arguments.no_length(self)
        items = arguments.length_of(self.datapipe, self)
        return batch_count(items, self.batch_size, self.drop_last)

    def _shuffled(self, items: Iterable[Any], size: int, random: Random) -> Iterator[Any]:
        if self.use_in_batch_shuffle:
            return _by_runs(items, size, lambda run: random.sample(run, len(run)))
        return Shuffle(items, size, random.getrandbits)


def _by_runs(items: Iterable[T], size: int, reorder: Callable[[Any], Iterable[T]]) -> Iterator[T]:
    return combinators.Expand(combinators.Batch(items, size, False, DataChunk), reorder)


class _Measured(float):
    """A length that carries its item. A heap compares these in C, and never the items."""

    __slots__ = ("item", "origin")
    item: Any
    origin: int


def _length(item: Any) -> int:
    return len(item)


@functional_datapipe("max_token_bucketize")
class MaxTokenBucketizer(Resumable[DataChunk[T]]):
    """Fills each batch, up to `max_token_count`, with the shortest of `buffer_size` waiting items.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper(["aaa", "b", "cccc", "dd"]).max_token_bucketize(4))
    [['b', 'dd'], ['aaa'], ['cccc']]

    An item's length is `len_fn(item)`. Items shorter than `min_len` or longer than `max_len` are
    dropped. With no `max_len`, an item that fits no batch is an error. With `include_padding`,
    every item counts as much as the longest in its batch.
    """

    _function_attribute = "len_fn"
    _yields = "batches"
    _holds_items = True

    def __init__(
        self,
        datapipe: Iterable[T],
        max_token_count: float,
        len_fn: Callable[[T], float] = _length,
        min_len: float = 0,
        max_len: float | None = None,
        buffer_size: int = 1000,
        include_padding: bool = False,
    ) -> None:
        self.datapipe = arguments.iterable("datapipe", datapipe)
        self.len_fn = arguments.function("len_fn", len_fn, takes=1)
        # Not counts: a length may be in seconds.
        self.max_token_count = arguments.amount("max_token_count", max_token_count)
        self.min_len = arguments.amount("min_len", min_len)
        self.max_len = arguments.amount("max_len", max_token_count if max_len is None else max_len)
        if not self.min_len <= self.max_len <= self.max_token_count:
            raise ValueError(
                "min_len, max_len and max_token_count must be in rising order, not "
                f"{self.min_len:g}, {self.max_len:g} and {self.max_token_count:g}"
            )
        self.buffer_size = arguments.count("buffer_size", buffer_size)
        self.include_padding, self.drops_long = include_padding, max_len is not None

    def _open_pass(self, at: Place) -> Iterator[DataChunk[T]]:
        def batches(items: Iterator[T], marks: RestartPoints) -> Iterator[DataChunk[T]]:
            demand, saved = at.inputs[0].demand, at.get("extra", {"held": [], "batched": 0})
            # Not `map`, under which a StopIteration in `len_fn` would end the epoch silently.
            pairs = zip(items, demand.positions(), strict=False)
            may_drop = self.drops_long or at.epoch.old is not None  # as that epoch began
            measured = (self._measured(*each, may_drop) for each in pairs)
            held = {each.origin: each for each in islice(measured, len(demand.wanted))}
            waiting = [held.pop(origin) for origin in saved["held"]]
            return self._batches(
                measured, marks, waiting[: saved["batched"]], waiting[saved["batched"] :]
            )

        return at.run(self.datapipe, batches, ring=4)

    def _measured(self, item: T, origin: int, may_drop: bool) -> _Measured:
        length = _Measured(self.len_fn(item))
        if length > self.max_len and not may_drop:
            raise ValueError(
                f"max_token_bucketize: an item of length {length:g} fits no batch of "
                f"{self.max_token_count:g}. Cut it first, or pass max_len= to drop such items."
            )
        length.item, length.origin = item, origin
        return length

    def _batches(
        self,
        items: Iterator[_Measured],
        marks: RestartPoints,
        batch: list[_Measured],
        heap: list[_Measured],
    ) -> Iterator[DataChunk[T]]:
        tokens, longest = 0.0, max(batch, default=0.0)
        for length in batch:
            tokens += length
        for length in self._shortest_first(items, marks, batch, heap):
            longest = max(longest, length)
            tokens = longest * (len(batch) + 1) if self.include_padding else tokens + length
            if tokens > self.max_token_count:
                yield DataChunk([each.item for each in batch])
                batch.clear()
                tokens = longest = length
            batch.append(length)
        if batch:
            yield DataChunk([each.item for each in batch])

    def _shortest_first(
        self,
        items: Iterator[_Measured],
        marks: RestartPoints,
        batch: list[_Measured],
        heap: list[_Measured],
    ) -> Iterator[_Measured]:
        due = marks.taken
        for length in items:
            if length.origin >= due:  # the heap's order decides between equal lengths
                held = [each.origin for each in (*batch, *heap)]
                marks.note({"held": held, "batched": len(batch)}, held=1)
                due = length.origin + 1 + len(held) // 2
            if self.min_len <= length <= self.max_len:
                heapq.heappush(heap, length)
                if len(heap) == self.buffer_size:
                    yield heapq.heappop(heap)
        while heap:
            yield heapq.heappop(heap)
