"""One pipe into several, which share one pass over it."""

from __future__ import annotations

import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TypeVar

from _native.pipes.branches import Branch, Pass
from _native.stages import running
from datapipes.bases.classes import IterDataPipe, Resumable, functional_datapipe
from datapipes.core import arguments, fingerprints
from datapipes.core.pipe import Pipe, is_pipe
from datapipes.core.streams import StreamWrapper
from datapipes.epoch import opening
from datapipes.epoch.comparing import first_items
from datapipes.epoch.jobs import Job
from datapipes.epoch.opening import WholePass
from datapipes.epoch.upstream import NOTHING, Upstream, upstream_of
from datapipes.resuming.place import Place
from datapipes.resuming.sharing import SharedPass
from instrument.base.portable import portable

T = TypeVar("T")
Route = Callable[[Any], Any]

# How long a branch waits for one that another thread reads, or may be about to read.
PATIENCE_S = 5.0
PATIENCE_FOR_UNREAD_S = 1.0


class _Passes:
    def __init__(self) -> None:
        self.lock, self.pid = threading.RLock(), os.getpid()
        self.pending: Pass | None = None  # until all branches have joined it
        self.latest: Callable[[], Pass | None] = lambda: None
        self.began_with: list[int] = []
        self.pinned: dict[object, list[int]] = {}  # by share: how a full cache's pass began


class Junction:
    """The source that branches share. As it stands, each branch gets every item."""

    method = "fork"
    are_pairs = True  # the branches' items correspond
    is_by_position = False  # which branch gets an item depends on the source's order
    _function_attribute: str | None = None
    copy: Callable[[Any], Any] | None = None

    def __init__(self, datapipe: Iterable[Any], num_instances: int, buffer_size: int) -> None:
        self.datapipe = arguments.iterable("datapipe", datapipe)
        self.num_instances = arguments.count("num_instances", num_instances)
        self.buffer_size = arguments.count("buffer_size", buffer_size, least=None)
        self._passes = _Passes()

    def route(self, taken: int) -> Route | None:
        """A function that says where each item goes, from the position `taken` on: see `Pass`."""
        return None

    def length(self, branch: _ChildDataPipe[Any]) -> int:
        return arguments.length_of(self.datapipe, branch)

    def branches(self) -> list[IterDataPipe[Any]]:
        return [_ChildDataPipe(self, number) for number in range(self.num_instances)]

    def upstream(self) -> Upstream:
        return upstream_of(self.datapipe) if is_pipe(self.datapipe) else NOTHING  # type: ignore[arg-type]

    def passes(self) -> _Passes:
        if self._passes.pid != os.getpid():  # a forked child has neither its threads nor its lock
            self._passes = _Passes()
        return self._passes

    def expect(self, reader: Upstream) -> None:
        """A pipeline with some of the branches begins. If it needs a new pass, so do the others."""
        with (passes := self.passes()).lock:
            opened = passes.pending.source.shared.progress.opened if passes.pending else []
            if any(is_open and (self, n) in reader.owners for n, is_open in enumerate(opened)):
                passes.pending = None

    def open(self, number: int, at: Place) -> Iterator[Any]:
        """Join the pass that the other branches are on, unless this one has been on it."""
        refill = at.epoch.refill
        passes = self.passes() if refill is None else refill.passes.setdefault(self, _Passes())
        with passes.lock:
            joined = passes.pending
            if joined is None or not self._may_join(joined, number, at):
                joined = self._begin(passes, at)
                for other in range(self.num_instances):
                    if refill is not None and (self, other) not in refill.cache.owners:
                        joined.leave(other)
            self._join(joined, number, at)
        branch = Branch(joined, number, self.copy, functools.partial(self._follow, number, at))
        start = at.shared.progress.starts[number]
        return at.select(branch, start[0]) if at.saved else branch

    def _may_join(self, pending: Pass, number: int, at: Place) -> bool:
        shared: SharedPass = pending.source.shared
        if shared.progress.opened[number]:
            return False
        if shared.whole is at.whole:
            return at.is_restored if shared.laps is None else shared.laps == at.epoch.real_laps
        # After a peek at one branch, the others must not join a pass that it has left.
        is_left = pending.abandoned and not shared.whole.has_ended
        is_for_others = (self, number) not in shared.whole.upstream.owners or shared.saved
        is_alike = shared.laps in (None, at.epoch.real_laps)
        return bool(is_for_others and is_alike and not is_left and self._is_open_in(at.whole))

    def _is_open_in(self, whole: WholePass) -> bool:
        """May it have branches that this pass does not read?"""
        return self not in whole.upstream.junctions or self in whole.upstream.open_junctions()

    def _begin(self, passes: _Passes, at: Place) -> Pass:
        if passes.pending is not None:  # those that have not joined it will not
            for number, is_open in enumerate(passes.pending.source.shared.progress.opened):
                if not is_open:
                    passes.pending.leave(number)
        shared = SharedPass(self, Place())
        shared.whole = at.whole
        earlier, passes.pending = passes.latest(), self.make_pass(shared)
        passes.latest = weakref.ref(passes.pending)
        if earlier is not None and earlier.source.shared.whole is not at.whole:
            earlier.successor = passes.latest
        return passes.pending

    def _join(self, joined: Pass, number: int, at: Place) -> None:
        shared, upstream, epoch = joined.source.shared, self.upstream(), at.epoch
        if shared.laps is None:
            shared.laps, shared.thread = epoch.real_laps, threading.get_ident()
            opening.claim(epoch, at.whole.root_or(self.datapipe), upstream.seeds)  # type: ignore[arg-type]
            is_cached = epoch.is_cached or self in at.whole.upstream.cached
            shared.source.within(epoch._replace(side=(), is_cached=is_cached), at.whole)
            shared.source.is_restored = shared.saved is not None
        elif shared.whole is not at.whole:
            for seeds in upstream.random:
                stage = epoch.stages[seeds] = shared.source.epoch.stages[seeds]
                epoch.require_agreement(stage)
        shared.progress.opened[number] = True
        if all(shared.progress.opened) and self._passes.pending is joined:
            self._passes.pending = None  # the iterators now keep the buffers
        at.shared, at.mark = shared, functools.partial(shared.mark, number)

    def _follow(self, number: int, at: Place, current: Pass) -> Pass:
        """Another loop has begun a new pass. On this thread, follow it if there is still time."""
        newer = current.successor and current.successor()
        with self.passes().lock:
            if not newer or not self._may_join(newer, number, at):
                return current
            if newer.source.shared.thread != threading.get_ident():
                return current
            if not current.readers[number]:
                self._join(newer, number, at)
                current.leave(number)
                return newer
            newer.leave(number)
        if self.are_pairs:
            raise RuntimeError(
                f"{self.method}: branch {number} is still on an earlier pass than another branch, "
                "so their items no longer correspond. Iterate all branches in each epoch, or build "
                "the source once for each."
            )
        return current

    def make_pass(self, shared: SharedPass) -> Pass:
        overflow = functools.partial(_overflow, self.method, self.buffer_size)
        source, progress = shared.items_of(self.datapipe), shared.progress
        route, again = self.route(progress.taken), progress.reached - progress.taken
        if route is not None and self._function_attribute and again > 0:
            from datapipes.resuming import repeatable

            route = repeatable.deciding(route, self.method, again)
        return Pass(source, progress, self.buffer_size, route, overflow)

    def checked(self, items: Iterator[Any], shared: SharedPass) -> Iterator[Any]:
        """Once a branch is cached, the source must come as it did, or the others would not fit."""
        if self not in shared.whole.upstream.cached or shared.progress.taken:
            return items
        passes = self.passes()
        passes.began_with = passes.pinned.get(shared.source.epoch.job.reader, [])
        fingerprint = fingerprints.of_identity if self.is_by_position else fingerprints.of_values
        return first_items(items, passes.began_with, fingerprint, self.unfit_for_a_cache())

    def pin(self, job: Job) -> None:
        self.passes().pinned[job.reader] = self.passes().began_with

    def unfit_for_a_cache(self) -> ValueError:
        return ValueError(
            f"in_memory_cache is on one branch of a {self.method} whose source changes from epoch "
            "to epoch, so its items would no longer fit the other branches'. Cache before what is "
            "random, or shuffle after the branches."
        )

    def from_state(self, entry: dict[str, Any], source: Place) -> SharedPass:
        return SharedPass(self, source, entry)

    def __getstate__(self) -> dict[str, Any]:
        return {name: portable(value) for name, value in vars(self).items() if name != "_passes"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _passes=_Passes())


def _overflow(method: str, limit: int, shared: Pass, reader: int) -> None:
    others = [(len(q), n) for n, q in enumerate(shared.queues) if q is not None and n != reader]
    held, lagging = max(others, default=(0, reader))
    state = shared.source.shared
    # In these passes a branch may never come. If it does, it gets the same order by itself.
    is_optional = (
        state.laps or state.whole.is_resumed or state.junction in state.whole.upstream.cached
    )
    is_mine = state.laps or (state.junction, lagging) in state.whole.upstream.owners
    if others and is_optional and is_mine and not state.progress.opened[lagging]:
        shared.leave(lagging)
        return
    me, start = threading.get_ident(), time.monotonic()
    while True:
        queue, its_reader = shared.queues[lagging], shared.readers[lagging]
        if queue is None or len(queue) < held or not others:
            running.waited(int((time.monotonic() - start) * 1e9))
            return
        patience = PATIENCE_S if its_reader else PATIENCE_FOR_UNREAD_S
        alone = its_reader == me or (not its_reader and me == threading.main_thread().ident)
        if alone or time.monotonic() - start > patience:
            raise BufferError(
                f"{method}: branch {lagging} lags behind branch {reader} with {held} unread items, "
                f"and buffer_size is {limit}. Read the branches in step (zip or mux them), raise "
                "buffer_size (-1 for no limit), or build the source once for each branch."
            )
        time.sleep(0.0005)


class _ChildDataPipe(Resumable[T]):
    _is_branch = _holds_items = True
    _free_settings = ("buffer_size",)

    def __init__(self, main_datapipe: Junction, instance_id: int) -> None:
        self.main_datapipe, self.instance_id = main_datapipe, instance_id

    def _open_pass(self, at: Place) -> Iterator[T]:
        return self.main_datapipe.open(self.instance_id, at)

    def __len__(self) -> int:
        return self.main_datapipe.length(self)

    def _junction(self) -> Junction:
        return self.main_datapipe

    def _other_settings(self) -> dict[str, Any]:
        return {"method": self.main_datapipe.method, "branch": self.instance_id}

    def _stage_inputs(self) -> Iterator[Pipe]:
        return filter(is_pipe, [self.main_datapipe.datapipe])  # type: ignore[arg-type]

    def _stage_traits(self) -> dict[str, Any]:
        return {"variant": self.instance_id}


@functional_datapipe("fork")
class Forker(IterDataPipe[T]):
    """Gives `num_instances` pipes, each with every item. They may be read from different threads.

    >>> from datapipes import IterableWrapper
    >>> left, right = IterableWrapper(range(3)).fork(2)
    >>> list(left.zip(right.map(str)))
    [(0, '0'), (1, '1'), (2, '2')]

    One branch may lead another by `buffer_size` items (-1: any number); beyond that it raises
    BufferError. `copy` gives each branch its own copy of an item. As in torch, one instance
    is the source itself and not a list.
    """

    def __new__(
        cls,
        datapipe: Iterable[T],
        num_instances: int,
        buffer_size: int = 1000,
        copy: Literal["shallow", "deep"] | None = None,
    ) -> Any:
        junction = Junction(datapipe, num_instances, buffer_size)
        if arguments.choice("copy", copy, (None, "shallow", "deep")) is not None:
            import copy as copying

            junction.copy = copying.copy if copy == "shallow" else copying.deepcopy
        return datapipe if num_instances == 1 else junction.branches()


class _Classifier(Junction):
    method = "demux"
    are_pairs = False
    _function_attribute = "classifier_fn"
    classifier_fn: Route
    drop_none: bool

    def route(self, taken: int) -> Route:
        classify, drop_none, count = self.classifier_fn, self.drop_none, self.num_instances

        def route(item: Any) -> int | None:
            number = classify(item)
            if number is None and drop_none:
                StreamWrapper.close_streams(item)
                return None
            if number is None or number not in range(count):
                raise ValueError(f"classifier_fn must return 0 to {count - 1}, not {number!r}")
            return int(number)

        return route

    def length(self, branch: _ChildDataPipe[Any]) -> int:
        raise arguments.no_length(branch)


@functional_datapipe("demux")
class Demultiplexer(IterDataPipe[T]):
    """Gives `num_instances` pipes, and each item to the one that `classifier_fn` numbers.

    >>> from datapipes import IterableWrapper
    >>> even, odd = IterableWrapper(range(5)).demux(2, lambda number: number % 2)
    >>> list(odd), list(even)
    ([1, 3], [0, 2, 4])

    With `drop_none`, None drops the item. At most `buffer_size` items wait for other branches.
    """

    def __new__(
        cls,
        datapipe: Iterable[T],
        num_instances: int,
        classifier_fn: Callable[[T], int | None],
        drop_none: bool = False,
        buffer_size: int = 1000,
    ) -> Any:
        junction = _Classifier(datapipe, num_instances, buffer_size)
        junction.classifier_fn = arguments.function("classifier_fn", classifier_fn, takes=1)
        junction.drop_none = drop_none
        return junction.branches()
