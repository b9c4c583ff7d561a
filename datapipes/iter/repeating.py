"""Making a stream longer, and saying how long it is."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import TypeVar

from _native.pipes import combinators
from _native.pipes.restart_points import RestartPoints
from _native.pipes.resuming import Select
from datapipes.bases.classes import Resumable, functional_datapipe
from datapipes.core import arguments
from datapipes.core.streams import StreamWrapper
from datapipes.epoch import jobs
from datapipes.epoch.shares import shifted
from datapipes.epoch.upstream import WORKERS, upstream_of
from datapipes.epoch.value import ENDLESS
from datapipes.resuming.demand import Demand
from datapipes.resuming.place import Input, Place, Restart

T = TypeVar("T")


@functional_datapipe("cycle")
class Cycler(Resumable[T]):
    """Reads its source `count` times, or for ever. It stores nothing: each pass is a new epoch.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper("ab").cycle(2))
    ['a', 'b', 'a', 'b']

    With no `count`, it ends after a pass that has no items.
    """

    _keeps_keys = _opens_inputs_itself = _rearranges = _leaves_items_alone = True

    def __init__(self, source_datapipe: Iterable[T], count: int | None = None) -> None:
        self.source_datapipe = arguments.iterable("source_datapipe", source_datapipe)
        self.count = None if count is None else arguments.count("count", count, least=0)

    def _open_pass(self, at: Place) -> Iterator[T]:
        first = at.next_input()
        marks = RestartPoints(at.get("given", 0), at.get("taken", 0), first, ring=4)

        def mark(position: int) -> Restart:
            given, taken, place = marks.before(position)
            return {"given": given, "taken": taken}, [(place, position - given)]

        at.mark = mark
        passes = self._passes(at, first, marks, at.demand.after(marks.given))
        return combinators.Wrap(lambda: itertools.chain.from_iterable(passes))

    def _passes(
        self, at: Place, place: Place, marks: RestartPoints, demand: Demand
    ) -> Iterator[Iterator[T]]:
        """`marks.taken` counts passes."""
        deal, empty = at.handed.deal, 0
        while marks.taken != self.count:
            epoch = at.handed.lap(marks.taken, self.count or ENDLESS)
            if deal is not None:
                epoch = epoch._replace(deal=shifted(deal, self.source_datapipe, marks.taken))
            at.hand(place, epoch)
            place.covers, is_new = True, place.saved is None
            items = iter(Input(self.source_datapipe, place, Demand() if is_new else demand))
            marks.note(place)
            if is_new and demand.start:  # how long it will be is not known
                items = Select(items, 0, *demand, StreamWrapper.close_streams, bool)
            yield items
            # With fewer items than ranks, this rank's turn comes in a later pass.
            empty = 0 if place.length else empty + 1
            if self.count is None and empty == (deal.share.total if deal else 1):
                return
            demand = demand.after(place.length or 0)
            marks.given, marks.taken = marks.given + (place.length or 0), marks.taken + 1
            place = Place()

    def _is_endless(self) -> bool:
        return self.count is None

    def __len__(self) -> int:
        if self.count is None:
            raise arguments.no_length(self)
        return self.count * arguments.length_of(self.source_datapipe, self)


@functional_datapipe("repeat")
class Repeater(Resumable[T]):
    """Yields each item, the same object, `times` times in a row. `times` is at least 2.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper("ab").repeat(2))
    ['a', 'a', 'b', 'b']
    """

    _keeps_keys = _takes_any_items = _holds_items = True

    def __init__(self, source_datapipe: Iterable[T], times: int) -> None:
        self.source_datapipe = arguments.iterable("source_datapipe", source_datapipe)
        self.times = arguments.count("times", times, least=2)

    def _open_pass(self, at: Place) -> Iterator[T]:
        times = self.times
        items, marks = at.follow(self.source_datapipe)
        repeated = combinators.Expand(items, lambda item: itertools.repeat(item, times), marks)
        return at.select(repeated, marks.given)

    def __len__(self) -> int:
        return self.times * arguments.length_of(self.source_datapipe, self)


@functional_datapipe("set_length")
class LengthSetter(Resumable[T]):
    """States a length that the pipe cannot know. It neither checks nor cuts the stream.

    >>> from datapipes import IterableWrapper
    >>> len(IterableWrapper("a1b").filter(str.isalpha).set_length(2))
    2
    """

    _keeps_keys = _one_for_one = True

    def __init__(self, source_datapipe: Iterable[T], length: int) -> None:
        self.source_datapipe = arguments.iterable("source_datapipe", source_datapipe)
        self.length = arguments.count("length", length, least=0)

    def _open_pass(self, at: Place) -> Iterator[T]:
        return combinators.Concat((at.input(self.source_datapipe),))

    def __len__(self) -> int:
        if not arguments.asking_quietly.get() or not upstream_of(self).divided & WORKERS:
            return self.length
        number, total = jobs.current().worker  # a loader asks what each worker will yield
        return len(range(number, self.length, total))
