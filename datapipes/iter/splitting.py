"""One pipe into several: by field, in turn or at random."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from random import Random
from typing import TYPE_CHECKING, Any, TypeVar

from _native.pipes.restart_points import RestartPoints
from datapipes.bases.classes import IterDataPipe, Resumable, functional_datapipe
from datapipes.core import arguments, fingerprints
from datapipes.core.graph import sources_first
from datapipes.core.pipe import is_pipe
from datapipes.epoch.comparing import first_items
from datapipes.epoch.upstream import NOTHING, WORKERS
from datapipes.epoch.value import ShardingError
from datapipes.iter.branching import Junction, Route, _ChildDataPipe
from datapipes.resuming import random_draws
from datapipes.resuming.place import Place

if TYPE_CHECKING:
    from typing_extensions import Self

T = TypeVar("T")
_OVERLAP = (
    "random_split picks by position, and its source comes in a new order on each pass, so the "
    "splits would overlap. Shuffle after the split."
)


def kept_columns(sequence_length: int, columns_to_skip: Sequence[int] | None) -> list[int]:
    given = () if columns_to_skip is None else columns_to_skip
    skipped = set(arguments.iterable("columns_to_skip", given))
    every = range(arguments.count("sequence_length", sequence_length))
    if skipped.issuperset(every):  # the type of error is torchdata's
        raise RuntimeError(f"columns_to_skip leaves none of the {sequence_length} columns")
    return [column for column in every if column not in skipped]


class _Columns(Junction):
    method = "unzip"
    columns: list[int]

    def route(self, taken: int) -> Route:
        return lambda row: [row[column] for column in self.columns]


@functional_datapipe("unzip")
class UnZipper(IterDataPipe[T]):
    """Gives a pipe for each of the first `sequence_length` fields, but for `columns_to_skip`.

    >>> from datapipes import IterableWrapper
    >>> letters, numbers = IterableWrapper([("a", 1), ("b", 2)]).unzip(2)
    >>> list(letters), list(numbers)
    (['a', 'b'], [1, 2])

    The pipes share one pass, with a `buffer_size` as in `fork`.
    """

    def __new__(
        cls,
        source_datapipe: Iterable[Sequence[T]],
        sequence_length: int,
        buffer_size: int = 1000,
        columns_to_skip: Sequence[int] | None = None,
    ) -> Any:
        columns = kept_columns(sequence_length, columns_to_skip)
        source = arguments.iterable("source_datapipe", source_datapipe)
        junction = _Columns(source, len(columns), buffer_size)
        junction.columns = columns
        return junction.branches()


class _Dealer(Junction):
    method = "round_robin_demux"
    are_pairs, is_by_position = False, True

    def route(self, taken: int) -> Route:
        turns = itertools.count(taken)
        return lambda item: next(turns) % self.num_instances

    def length(self, branch: _ChildDataPipe[Any]) -> int:
        return len(range(branch.instance_id, super().length(branch), self.num_instances))


@functional_datapipe("round_robin_demux")
class RoundRobinDemultiplexer(IterDataPipe[T]):
    """Gives `num_instances` pipes, and deals the items out to them in turn.

    >>> from datapipes import IterableWrapper
    >>> first, second = IterableWrapper(range(5)).round_robin_demux(2)
    >>> list(first), list(second)
    ([0, 2, 4], [1, 3])

    The pipes share one pass, with a `buffer_size` as in `demux`.
    """

    def __new__(cls, datapipe: Iterable[T], num_instances: int, buffer_size: int = 1000) -> Any:
        return _Dealer(datapipe, num_instances, buffer_size).branches()


class _Lottery:
    """Assigns positions to splits, by drawing without replacement from each split's quota."""

    def __init__(self, weights: list[float], total_length: int, seed: int) -> None:
        self.quotas, self.total_length = _scaled(weights, total_length), total_length
        self.seed = arguments.count("seed", seed, least=None)
        self.began_with: dict[object, list[int]] = {}  # by share: the source's first items

    def draws(self, taken: int, left: list[float]) -> Iterator[int]:
        """From the position `taken` on. `left` is what remains of each quota, kept up to date."""
        choose, splits = random_draws.skip(Random(self.seed), 2 * taken).choices, range(len(left))
        for remaining in reversed(range(self.total_length - taken)):
            [split] = choose(splits, left)
            left[split] -= 1
            if left[split] < 0 and remaining:  # it had only a fraction left
                left[split] = 0
                left[:] = _scaled(left, remaining)
            yield split
        raise ValueError(f"random_split: the source goes on past total_length, {self.total_length}")


def _scaled(weights: list[float], total: int) -> list[float]:
    whole = sum(weights)
    return [each * total / whole for each in weights]


class SplitterIterator(Resumable[T]):
    """One of the pipes that `random_split` gives."""

    _keeps_keys = True

    def __init__(self, source_datapipe: Iterable[T], lottery: _Lottery, number: int) -> None:
        self.source_datapipe, self._lottery, self._number = source_datapipe, lottery, number

    def override_seed(self, seed: int) -> Self:
        """Split by another seed from the next pass on, in this pipe and its siblings."""
        self._lottery.seed = arguments.count("seed", seed, least=None)
        return self

    def _open_pass(self, at: Place) -> Iterator[T]:
        _require_one_order(self.source_datapipe)  # a shuffle may have been switched on since
        if at.epoch.job.worker.total > 1 and (at.upstream or NOTHING).partly_divided & WORKERS:
            raise ShardingError(
                "random_split picks by position, and each worker has a share of its source, so "
                "loaders with other workers would have overlapping splits. Shard after the split."
            )
        left = list(at.get("extra", self._lottery.quotas))

        def mine(items: Iterator[T], marks: RestartPoints) -> Iterator[T]:
            if not marks.taken and not (at.upstream or NOTHING).mapped:
                seen = self._lottery.began_with.setdefault(at.epoch.job.reader, [])
                items = first_items(items, seen, fingerprints.of_identity, ValueError(_OVERLAP))
            for item, split in zip(items, self._lottery.draws(marks.taken, left), strict=False):
                if split == self._number:
                    marks.note(left[:], ahead=1)
                    yield item

        return at.run(self.source_datapipe, mine)

    def _other_settings(self) -> dict[str, Any]:
        lottery = self._lottery
        return {"split": self._number, "seed": lottery.seed, "sizes": repr(lottery.quotas)}

    def __len__(self) -> int:
        quotas = self._lottery.quotas
        if not all(quota.is_integer() for quota in quotas):
            raise TypeError(
                "these weights do not divide total_length into whole numbers, so a split's length "
                "is not known in advance. Give counts as weights, or add .set_length(n)."
            )
        return int(quotas[self._number])

    def _stage_traits(self) -> dict[str, Any]:
        return {"variant": self._number}


@functional_datapipe("random_split")
class RandomSplitter(IterDataPipe[T]):
    """Gives a pipe for each key of `weights`, or only for `target`, and each item to one of them.

    >>> from datapipes import IterableWrapper
    >>> train, valid = IterableWrapper(range(5)).random_split({"train": 3, "valid": 2}, seed=0)
    >>> list(train), list(valid)
    ([2, 3, 4], [0, 1])

    The split is the same in every epoch, worker and rank. Each pipe reads the whole source by
    itself and picks by position, so shuffle after the split and not before. A source with no
    length needs `total_length`.
    """

    def __new__(
        cls,
        source_datapipe: Iterable[T],
        weights: Mapping[Any, float],
        seed: int,
        total_length: int | None = None,
        target: Any = None,
    ) -> Any:
        source: Any = arguments.iterable("source_datapipe", source_datapipe)
        if not isinstance(weights, Mapping):
            raise TypeError(f"weights must be a dict, not {type(weights).__name__}")
        shares = [arguments.amount("each of weights", value) for value in weights.values()]
        if not any(shares):
            raise ValueError("weights must hold at least one weight above 0")
        if target is not None and target not in weights:
            raise KeyError(f"target must be one of {list(weights)}, not {target!r}")
        if total_length is None:
            try:
                total_length = len(source)
            except TypeError as error:
                raise TypeError("total_length is needed, as the source has no length") from error
        lottery = _Lottery(shares, arguments.count("total_length", total_length, least=0), seed)
        _require_one_order(source)
        splits = [SplitterIterator(source, lottery, number) for number in range(len(shares))]
        return splits if target is None else splits[list(weights).index(target)]


def _require_one_order(source: Any) -> None:
    pipes = [pipe for pipe, _ in sources_first([source])] if is_pipe(source) else []
    if any(pipe._is_random() or not pipe._has_one_order() for pipe in pipes):
        raise ValueError(_OVERLAP)
