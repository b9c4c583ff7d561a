"""Where one pass over one pipe stands, and how it opens its inputs.

A place can say, for any position that the pass has reached, what it would take to start there
again. So a pipe that holds items back stores nothing as it runs: it asks its input about an earlier
position when a state is taken. A place outlives its iterator, and so holds no pipe and no data.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, count, islice
from typing import TYPE_CHECKING, Any, NoReturn

from _native.pipes.combinators import Wrap
from _native.pipes.restart_points import RestartPoints
from _native.pipes.resuming import Counted, Select
from _native.stages.proxies import as_pass
from datapipes.core.graph import registered
from datapipes.core.peers import is_array
from datapipes.core.pipe import Pipe, is_pipe
from datapipes.core.sets import in_one_order
from datapipes.core.streams import StreamWrapper
from datapipes.epoch import opening, shares
from datapipes.epoch.opening import WholePass
from datapipes.epoch.seeds import seeds_of
from datapipes.epoch.upstream import NOTHING, Upstream, upstream_of
from datapipes.epoch.value import Deal, Epoch
from datapipes.resuming.demand import EVERYTHING, Demand, ResumeError

if TYPE_CHECKING:
    from random import Random

    from datapipes.epoch.comparing import Tap
    from datapipes.resuming.holdings import Holdings
    from datapipes.resuming.own_inputs import OwnInputs

# For a position: plain data, and each input with the earliest of its positions that is needed.
Restart = tuple[dict[str, Any], Sequence[tuple["Place", int]]]
_ends = count(1)


class Place:
    epoch: Epoch
    whole: WholePass
    handed: Epoch  # to its inputs

    demand = EVERYTHING
    length: int | None = None  # once the pass has ended
    ended_as = 0  # the n-th of this process
    finished = False  # it was resumed at its end
    upstream: Upstream | None = None  # once it has been opened
    is_root = False  # a loop or a loader has opened it
    is_input = False  # a built-in pipe has
    is_restored = False  # it is of the pass, and the lap of a cycle, that a state was taken in
    is_undivided = False  # another place of the same pipe takes a share of it
    has_sides = False  # its inputs may lead to the same pipe
    covers = False  # it has the counters behind a junction too, as no input's place will
    keeps_its_own = False  # the user's iterator answers for its state
    mark: Callable[[int], Restart] | None = None  # by default, its inputs are in step with it
    shared: Any = None  # of a branch, the place of the pass that it shares
    opener: Place | None = None  # the pass whose code has opened it
    own_inputs: OwnInputs | None = None  # of a user's pipe
    tap: Tap | None = None
    reader: Tap | None = None  # the tap of the pass that takes its items
    facts: dict[str, int] | None = None  # of its first items, which a replay must repeat
    loaded: dict[str, Any] | None = None  # the state, until the first item is asked for
    description: Any = None
    is_a_piece = False  # of our loader's state, which describes the pipeline and counts its epochs
    holdings: Holdings | None = None  # of a later shuffle, whose positions are this pass's
    name = "the source"
    # The errors that a later `skip_errors` passes over, in this stage and in those before it.
    catches: tuple[type[Exception], ...] = ()
    caught_before: tuple[type[Exception], ...] = ()
    _marks: RestartPoints | None = None

    def __init__(self, saved: dict[str, Any] | None = None) -> None:
        self.saved = saved
        self.inputs: list[Place] = []
        self.opened: dict[object, int] = {}  # by its code: see `datapipes.epoch.opening`
        self._claimed = 0

    def within(self, epoch: Epoch, whole: WholePass) -> Place:
        self.epoch = self.handed = epoch
        self.whole = whole
        return self

    def open(self, upstream: Upstream, name: str) -> None:
        self.upstream, self.name = upstream, name
        self.counts = self.end_counts = [self.whole.read(counter) for counter in upstream.counters]

    def end(self, items: int) -> None:
        length = self.demand.start + items - len(self.demand.wanted)
        if length < self.demand.start or self.length not in (None, length):
            self._changed(length)
        self.end_counts = [self.whole.read(each) for each in (self.upstream or NOTHING).counters]
        self.ended_as = 0 if self.finished else next(_ends)
        self.length = length
        self.whole.has_ended |= self.is_root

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
        place, epoch = self.inputs[self._claimed - 1], self.handed
        if self.has_sides:
            epoch = epoch._replace(side=(*epoch.side, self._claimed - 1))
        place.is_restored = self.is_restored
        return self.hand(place, epoch)

    def hand(self, place: Place, epoch: Epoch) -> Place:
        """Makes `place` that of an input, in this epoch or a lap of it."""
        place.reader = self.tap
        place.catches = place.caught_before = self.caught_before
        return place.within(epoch, self.whole)

    def merged_inputs(self, sources: Sequence[Iterable[Any]]) -> list[Place]:
        """For a pipe that yields the items of all of `sources`."""
        places = []
        for source in sources:
            places.append(self.next_input())
            if (deal := self.handed.deal) is not None:
                self.handed = self.handed._replace(deal=shares.shifted(deal, source))
        return places

    def inner(self, pipe: Pipe, position: int, place: Place) -> Place:
        """Makes `place` that of the pipe which this one's function has made of an input item."""
        epoch = self.handed.lap(position)._replace(within=self.levels())
        if self.tap is not None and upstream_of(pipe).mapped:
            self.tap.lose_track()
        return place.within(opening.open_within(epoch, self.whole, pipe, {}), self.whole)

    def levels(self) -> Any:
        """Among whom this pass's items are divided, before it or after."""
        epoch = self.epoch
        return epoch.within | epoch.alike | (self.upstream or NOTHING).divided_in(epoch.job)

    def seed(self, pipe: Pipe) -> int:
        epoch, seeds, whole = self.epoch, seeds_of(pipe), self.whole
        opening.claim(epoch, whole.root_or(pipe), [seeds])
        if whole.plan.get(id(pipe), True) is None:  # it has one item, and several readers
            epoch = epoch._replace(alike=frozenset())
        return epoch.seed(
            seeds, upstream_of(pipe).divided_in(epoch.job), seeds in whole.upstream.twice
        )

    def random(self, pipe: Pipe) -> Random:
        """The generator for this pass of a random pipe."""
        from random import Random

        return Random(self.seed(pipe))

    def every_nth(self, source: Iterable[Any], number: int, total: int, staged: bool = True) -> Any:
        """The items of `source` at `number`, `number + total` and so on."""

        def taken_for(position: int) -> int:
            return (position - 1) * total + number + 1 if position else 0

        wanted, start = self.demand
        items = self.input(
            source, Demand([each * total + number for each in wanted], taken_for(start))
        )
        before, items.staged = items.place, staged
        self.mark = lambda position: ({}, [(before, taken_for(position))])

        def share() -> Iterator[Any]:
            every = iter(items)
            later = islice(every, total - 1 if start else number, None, total)
            return chain(islice(every, len(wanted)), later) if wanted else later

        return Wrap((lambda: items) if total == 1 else share)

    def dealt(self, source: Iterable[Any], deal: Deal) -> Any:
        """The share of `source` that a later sharding filter has asked for."""
        total = deal.share.total
        self.handed = self.handed._replace(deal=None, alike=self.handed.alike | deal.levels)
        if not deal.rotates:
            return self.every_nth(source, deal.pick(0, False), total)
        before, (wanted, start) = self.next_input(), self.demand
        blocks = None if before.length is None else before.length // total
        mine = [at * total + deal.pick(at, blocks is None or at < blocks) for at in wanted]
        items = Input(source, before, Demand(mine, start * total))
        self.mark = lambda position: ({}, [(before, position * total)])

        def share() -> Iterator[Any]:
            yield from islice(every := iter(items), len(mine))
            for at in count(start):
                block = list(islice(every, total))
                is_full = len(block) == total
                if (index := deal.pick(at, is_full)) < len(block):
                    block = block[index : index + 1]
                    yield block.pop()
                if not is_full:
                    return

        return Wrap(share)

    def input(self, source: Iterable[Any], demand: Demand | None = None) -> Input:
        """`source`, to be iterated once. By default it has one item for each of this pass's."""
        place = self.next_input()
        if demand is None:
            place.holdings, demand = self.holdings, self.demand
        return Input(source, place, demand)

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
        before, is_mapped = items.place, (self.upstream or NOTHING).mapped

        def mark(position: int) -> Restart:
            given, taken, extra = marks.before(position)
            own = {"given": given, "taken": taken, "extra": extra}
            if is_mapped and given < (last := _point(marks))[0]:
                earlier = (_point(marks, at) for at in range(max(given, last[0] - 12), last[0]))
                own["reached"] = [last, *earlier]
            return own, [(before, min(_held(extra), default=taken * scale))]

        self.mark, self._marks = mark, marks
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
        if (marks := self._marks) is not None and (then := self.get("reached")) is not None:
            from datapipes.resuming import repeatable

            def is_there() -> bool:  # restart points may be noted at other positions now
                pairs = ((_point(marks, each[0]), each) for each in then)
                return all(now == each for now, each in pairs if now[0] == each[0] > first)

            items = repeatable.reaching(items, then[0][0] - first + 1, is_there, self.name)
        if start == first:
            return items
        return Select(items, first, wanted, start, StreamWrapper.close_streams, self._changed)

    def pick(self, data: Any) -> Iterable[Any]:
        """The demanded items of any iterable."""
        wanted, start = self.demand
        if not start:
            return data  # type: ignore[no-any-return]
        if type(data) not in (list, tuple, range, str, bytes) and not is_array(data):
            return self.select(iter(data), 0)
        if len(data) < start:
            self._changed(len(data))
        return map(data.__getitem__, chain(wanted, range(start, len(data))))


def _point(marks: RestartPoints, position: int | None = None) -> list[int]:
    given, taken, extra = marks.before(marks.given if position is None else position)
    return [given, taken, sum(_held(extra))]


def _held(extra: Any) -> Sequence[int]:
    return extra.get("held", ()) if type(extra) is dict else ()


class Input:
    staged = True  # it makes its own spans

    def __init__(self, source: Iterable[Any], place: Place, demand: Demand) -> None:
        self.source, self.place = source, place
        place.demand, place.is_input = demand.within(place.length), True

    def __iter__(self) -> Iterator[Any]:
        source: Any = self.source
        place, method = self.place, getattr(type(source), "__iter__", None)
        # A decorator copies a function's attributes, so the wrapper names itself.
        if getattr(method, "wrapper", None) is method is not None:
            return method.begin(source, place, self.staged)  # type: ignore[no-any-return]
        if is_pipe(source):
            registered(source)
        place.covers = True
        place.open(upstream_of(source) if is_pipe(source) else NOTHING, type(source).__name__)
        if place.finished:
            items: Iterable[Any] = ()
        elif place.epoch.deal is not None:
            items = place.dealt(source, place.epoch.deal)
        else:
            items = place.pick(in_one_order(source))
        return as_pass(iter(items), None, None, place)
