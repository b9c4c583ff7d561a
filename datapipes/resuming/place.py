"""Where one pass over one pipe stands, and how it opens its inputs.

A place can say, for any position that the pass has reached, what it would take to start there
again. So a pipe that holds items back stores nothing as it runs: it asks its input about an earlier
position when a state is taken. A place outlives its iterator, and so holds no pipe and no data.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, count
from typing import Any, NoReturn

from _native.pipes.combinators import Wrap
from _native.pipes.restart_points import RestartPoints
from _native.pipes.resuming import Counted, Select
from _native.stages.proxies import as_pass
from datapipes.core.graph import registered
from datapipes.core.pipe import is_pipe
from datapipes.core.sets import in_one_order
from datapipes.resuming.demand import EVERYTHING, Demand, ResumeError
from datapipes.resuming.upstream import NOTHING, Upstream, upstream_of

# For a position: plain data, and each input with the earliest of its positions that is needed.
Restart = tuple[dict[str, Any], Sequence[tuple["Place", int]]]
_ends = count(1)


class Place:
    demand = EVERYTHING
    length: int | None = None  # once the pass has ended
    ended_as = 0  # the n-th of this process
    finished = False  # it was resumed at its end
    upstream: Upstream | None = None  # once it has been opened
    is_input = False
    covers = False  # it restores the epochs behind a junction too, as no input's place will
    keeps_its_own = False  # the user's iterator answers for its state
    mark: Callable[[int], Restart] | None = None  # by default, its inputs are in step with it
    shared: Any = None  # of a branch, the place of the pass that it shares
    steps: Any = None  # see `datapipes.peeks`
    loaded: dict[str, Any] | None = None  # the state, until the first item is asked for
    description: Any = None
    name = "the source"

    def __init__(self, saved: dict[str, Any] | None = None) -> None:
        self.saved = saved
        self.inputs: list[Place] = []
        self._claimed = 0

    def open(self, upstream: Upstream, name: str) -> None:
        self.upstream, self.name = upstream, name
        self.counts = self.end_counts = [counter.read() for counter in upstream.counters]

    def end(self, items: int) -> None:
        length = self.demand.start + items - len(self.demand.wanted)
        if length < self.demand.start or self.length not in (None, length):
            self._changed(length)
        self.end_counts = [counter.read() for counter in (self.upstream or NOTHING).counters]
        self.ended_as = 0 if self.finished else next(_ends)
        self.length = length

    def _changed(self, length: int) -> NoReturn:
        had = f"at least {self.demand.start}" if self.length is None else self.length
        raise ResumeError(
            f"{self.name} ends after {length} items, and had {had} when the state was taken: "
            "its data has changed, or does not come the same way twice"
        )

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.saved is None else self.saved.get(key, default)

    def next_input(self) -> Place:
        """The place of the next input. A resumed one knows its `length` if that was known."""
        if self._claimed == len(self.inputs):
            self.inputs.append(Place())
        self._claimed += 1
        return self.inputs[self._claimed - 1]

    def input(self, source: Iterable[Any], demand: Demand | None = None) -> Input:
        """`source`, to be iterated once. By default it has one item for each of this pass's."""
        return Input(source, self.next_input(), self.demand if demand is None else demand)

    def batches(self, source: Iterable[Any], size: int) -> Input:
        """`source`, for a pipe that makes each item from the next `size` of it."""
        wanted = [each for at in self.demand.wanted for each in range(at * size, (at + 1) * size)]
        items = self.input(source, Demand(wanted, self.demand.start * size))
        before = items.place
        self.mark = lambda position: ({}, [(before, position * size)])
        return items

    def follow(
        self, source: Iterable[Any], scale: int = 1, ring: int = 32
    ) -> tuple[Input, RestartPoints]:
        """For a pipe that notes restart points as it reads `scale` items at a time. See `select`.

        A restart point's extra is plain data. Where it is a dict, "held" names earlier inputs to be
        read again first.
        """
        extra = self.get("extra")
        marks = RestartPoints(self.get("given", 0), self.get("taken", 0), extra, ring)
        held = sorted(_held(extra))
        items = self.input(source, Demand(held, marks.taken * scale))
        marks.taken -= len(held)
        before = items.place

        def mark(position: int) -> Restart:
            given, taken, extra = marks.before(position)
            own = {"given": given, "taken": taken, "extra": extra}
            return own, [(before, min(_held(extra), default=taken * scale))]

        self.mark = mark
        return items, marks

    def run(
        self,
        source: Iterable[Any],
        body: Callable[[Iterator[Any], RestartPoints], Iterable[Any]],
        ring: int = 32,
    ) -> Iterator[Any]:
        """`follow` for a generator, whose items are counted for it."""
        items, marks = self.follow(source, ring=ring)
        made = Wrap(lambda: body(Counted(items, marks, False), marks))
        return self.select(Counted(made, marks, True), marks.given)

    def select(
        self, items: Iterator[Any], first: int, demand: Demand | None = None
    ) -> Iterator[Any]:
        """The demanded ones among `items`, which begin at the position `first`."""
        wanted, start = demand or self.demand
        if start == first:
            return items
        from datapipes.core.streams import StreamWrapper

        return Select(items, first, wanted, start, StreamWrapper.close_streams, self._changed)

    def pick(self, data: Any) -> Iterable[Any]:
        """The demanded items of any iterable."""
        wanted, start = self.demand
        if not start:
            return data  # type: ignore[no-any-return]
        if type(data) not in (list, tuple, range, str, bytes) and not _is_array(data):
            return self.select(iter(data), 0)
        if len(data) < start:
            self._changed(len(data))
        return map(data.__getitem__, chain(wanted, range(start, len(data))))


def _held(extra: Any) -> Sequence[int]:
    return extra.get("held", ()) if type(extra) is dict else ()


def _is_array(data: object) -> bool:
    return type(data).__name__ in ("ndarray", "Tensor")


class Input:
    def __init__(self, source: Iterable[Any], place: Place, demand: Demand) -> None:
        self.source, self.place = source, place
        place.demand, place.is_input = demand.within(place.length), True

    def __iter__(self) -> Iterator[Any]:
        source: Any = self.source
        place, method = self.place, getattr(type(source), "__iter__", None)
        # A decorator copies a function's attributes, so the wrapper names itself.
        if getattr(method, "wrapper", None) is method is not None:
            return method.begin(source, place, True)  # type: ignore[no-any-return]
        if is_pipe(source):
            registered(source)
        place.covers = True
        place.open(upstream_of(source) if is_pipe(source) else NOTHING, type(source).__name__)
        items = () if place.finished else place.pick(in_one_order(source))
        return as_pass(iter(items), None, None, place)
