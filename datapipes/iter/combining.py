"""Several pipes into one."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any, TypeVar

from _native.pipes import combinators
from datapipes.bases.classes import IterDataPipe, Resumable, functional_datapipe
from datapipes.core import arguments, former_names
from datapipes.epoch.jobs import Job
from datapipes.epoch.shares import count_of
from datapipes.epoch.upstream import upstream_of
from datapipes.epoch.value import ShardingError
from datapipes.resuming.demand import Demand
from datapipes.resuming.place import Input, Place, Restart

T = TypeVar("T")


@functional_datapipe("concat")
class Concater(Resumable[T]):
    """All of each pipe in turn.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper("ab").concat(IterableWrapper("c")))
    ['a', 'b', 'c']
    """

    _keeps_keys = _merges = _rearranges = True

    def __init__(self, *datapipes: IterDataPipe[T]) -> None:
        self.datapipes = arguments.pipes("datapipes", datapipes, IterDataPipe)

    def _open_pass(self, at: Place) -> Iterator[T]:
        inputs, demand = [], at.demand
        for pipe, place in zip(self.datapipes, at.merged_inputs(self.datapipes), strict=True):
            inputs.append(Input(pipe, place, demand))
            demand = Demand() if place.length is None else demand.after(place.length)
        at.mark = functools.partial(_in_turn, at.inputs)
        return combinators.Concat(inputs)

    def _count(self, limit: int) -> int | None:
        counts = [count_of(pipe, limit) for pipe in self.datapipes]
        return None if None in counts else sum(filter(None, counts))

    def __len__(self) -> int:
        return sum(arguments.length_of(pipe, self) for pipe in self.datapipes)


def _in_turn(places: list[Place], position: int) -> Restart:
    positions = []
    for place in places:
        positions.append((place, position))
        position = 0 if place.length is None else max(0, position - place.length)
    return {}, positions


@functional_datapipe("mux")
class Multiplexer(Resumable[T]):
    """One item from each pipe in turn, for as many whole rounds as the shortest allows.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper("abc").mux(IterableWrapper("XY")))
    ['a', 'X', 'b', 'Y']
    """

    _merges = _holds_items = True

    def __init__(self, *datapipes: Iterable[T]) -> None:
        self.datapipes = tuple(arguments.iterable("datapipes", pipe) for pipe in datapipes)

    def _open_pass(self, at: Place) -> Iterator[T]:
        size, places, (wanted, start) = len(self.datapipes) or 1, at.inputs, at.demand
        rounds = Demand(sorted({each // size for each in wanted} - {start // size}), start // size)
        inputs = [at.input(pipe, rounds) for pipe in self.datapipes]
        at.mark = lambda position: ({}, [(place, position // size) for place in places])
        # Rounds are read whole, so the demand is numbered again within those that are read.
        firsts = {each: size * at for at, each in enumerate([*rounds.wanted, rounds.start])}
        *within, last = (firsts[each // size] + each % size for each in (*wanted, start))
        return at.select(combinators.Mux(inputs), 0, Demand(within, last))

    def _counts_items(self) -> bool:
        return True

    def __len__(self) -> int:
        return _shortest(self.datapipes, self) * len(self.datapipes)


@functional_datapipe("zip")
class Zipper(Resumable[tuple[Any, ...]]):
    """A tuple with one item from each pipe, until the shortest ends.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper("abc").zip(IterableWrapper(range(2))))
    [('a', 0), ('b', 1)]
    """

    def __init__(self, *datapipes: IterDataPipe[Any]) -> None:
        self.datapipes = arguments.pipes("datapipes", datapipes, IterDataPipe, least=0)

    def _open_pass(self, at: Place) -> Iterator[tuple[Any, ...]]:
        if at.epoch.job.is_shared and at.upstream and at.upstream.partly_divided:
            self._check_shares(at.epoch.job)
        return combinators.Zip([at.input(pipe) for pipe in self.datapipes])

    def _check_shares(self, job: Job) -> None:
        """A share may be paired with something endless, but not with the whole of its partner."""
        lengths: dict[bool, list[int]] = {True: [], False: []}
        for pipe in self.datapipes:
            if (length := arguments.length_if_any(pipe)) is not None:
                lengths[bool(upstream_of(pipe).partly_divided)].append(length)
        total = job.rank.total * job.worker.total
        pairs = product(lengths[True], lengths[False])
        if any(share < whole and abs(share * total - whole) < total for share, whole in pairs):
            raise ShardingError(
                "zip would pair a share of one input with the start of another that is not "
                "sharded. Put sharding_filter() after the zip, or on each input."
            )

    def _counts_items(self) -> bool:
        return True

    def __len__(self) -> int:
        return _shortest(self.datapipes, self)


def _shortest(sources: Iterable[object], pipe: object) -> int:
    return min((arguments.length_of(source, pipe) for source in sources), default=0)


__getattr__ = former_names.find
