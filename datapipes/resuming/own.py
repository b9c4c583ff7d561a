"""Passes over the user's own code: by replay, or by the state that it keeps itself."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from itertools import repeat
from types import GeneratorType
from typing import Any

from _native.pipes.combinators import Wrap
from _native.pipes.restart_points import RestartPoints
from _native.stages.proxies import as_pass
from _native.stages.stage import watch
from _native.system.errors import pass_on_interrupt
from datapipes.core.pipe import has_state, is_pipe
from datapipes.resuming.demand import ResumeError
from datapipes.resuming.own_inputs import OwnInputs
from datapipes.resuming.place import Place, Restart

NOTE_EVERY = 64  # items; a later stage that holds some back needs a state from before them
UNORDERED = (
    "it would be replayed, and a parallel_map with ordered=False before it never comes in the same "
    "order again. Give it state_dict() and load_state_dict(), or use ordered=True"
)
# Iterators whose items a pass takes ahead of its loop, so that only the pass knows where that is.
read_ahead: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
is_asking: ContextVar[bool] = ContextVar("is_asking", default=False)


class Own:
    """The user's state, which is kept apart from ours as it may be anything."""

    def __init__(self, value: Any) -> None:
        self.value = value


def begin(holder: Any, iterate: Callable[[Any], Any], at: Place, of_a_pipe: bool = True) -> Any:
    """The iterator of a pass over `holder`, which `iterate(holder)` starts."""
    at.covers = True
    if has_state(holder) and not hasattr(type(holder), "__next__"):
        if at.get("own") is not None:
            holder.load_state_dict(_copy(at.get("own").value))
        if at.get("over"):
            return iter(())
        iterator = iterate(holder)
        if of_a_pipe and not at.is_input and at.saved is None:
            at.mark = _asking(weakref.ref(holder), weakref.ref(at))
            return iterator
        return _noted(holder, iterator, at, of_a_pipe)
    iterator = iterate(holder)
    if has_state(iterator):
        if at.get("own") is not None:
            iterator.load_state_dict(_copy(at.get("own").value))
        if of_a_pipe and not at.is_input:
            at.keeps_its_own = True
            return iterator
        return _noted(iterator, iterator, at, False)
    if at.upstream is not None and at.upstream.unordered:
        refuse(at, UNORDERED)
    return replayed(iterator, at)


def replayed(iterator: Any, at: Place) -> Any:
    """The demanded items of an iterator that begins at the start of the epoch."""
    if not at.demand.start:
        return iterator
    items = calls_of(iterator)
    if at.tap is not None:  # it must see the items that are passed over too
        watch(items := as_pass(items, None, None, None), None, at.tap)
    return at.select(items, 0)


def calls_of(iterator: Any) -> Iterator[Any]:
    """`iter()` on a pipe that is its own iterator would start it again."""
    return map(next, repeat(iterator)) if is_pipe(iterator) else iterator


def refuse(at: Place, reason: str) -> None:
    mark: Restart = {"refused": f"{at.name} cannot resume: {reason}"}, ()
    at.mark = lambda position: mark if position else ({}, ())


def require_not_read_ahead(iterator: object) -> None:
    """Of a loader, whose state the program asks for."""
    whole = None if iterator is None else read_ahead.get(iterator)
    if whole is not None and not whole.has_ended and not is_asking.get():
        raise ResumeError(
            "a pipeline reads this loader ahead of the loop, so the loader's state would lose the "
            "batches that are on their way. Take the state of that pipeline's iterator instead"
        )


def _copy(state: Any) -> Any:
    import copy

    return copy.deepcopy(state)


def state_of(holder: Any) -> Own | None:
    token = is_asking.set(True)
    try:
        state = holder.state_dict()
    finally:
        is_asking.reset(token)
    return None if state is None else Own(_copy(state))


def _asking(holder: Callable[[], Any], place: Callable[[], Any]) -> Callable[[int], Restart]:
    """The last stage is only ever asked where it stands now."""

    def mark(position: int) -> Restart:
        over = bool(place().ended_as or place().get("over"))
        return {"given": position, "over": over, **_point(holder(), place().own_inputs)}, ()

    return mark


def _point(holder: Any, inputs: OwnInputs | None) -> dict[str, Any]:
    return {"own": state_of(holder), "read": (inputs and inputs.positions()) or None}


def _noted(holder: Any, iterator: Iterator[Any], at: Place, of_a_pipe: bool) -> Iterator[Any]:
    saved = {"own": at.get("own"), "read": at.get("read")}
    marks = RestartPoints(at.get("given", 0), 0, saved, ring=4)
    noting = _Noting(holder, iterator, marks, at)
    alive = weakref.ref(noting)

    def mark(position: int) -> Restart:
        if (current := alive()) is not None and position == marks.given:
            current.note_if_idle()
        given, _, point = marks.before(position)
        return {"given": given, **(point or {})}, ()

    is_last = of_a_pipe and not at.is_input
    at.mark = _asking(weakref.ref(holder), weakref.ref(at)) if is_last else mark
    return at.select(Wrap(lambda: noting), marks.given)


class _Noting:
    def __init__(
        self, holder: Any, iterator: Iterator[Any], marks: RestartPoints, at: Place
    ) -> None:
        self.holder, self.iterator, self.marks = holder, iterator, marks
        self.inputs, self.name, self.to_reach = at.own_inputs, at.name, at.get("read")
        self.fresh_point: dict[str, Any] | None = None  # no item has come since it was noted
        self.busy = threading.Lock()
        self.noted, self.due = marks.given, marks.given + 1
        # It may count epochs. A generator has not begun, so it still has the last pass's state.
        if not marks.given and type(iterator) is not GeneratorType:
            self.noted = -1
            self._note()

    def __iter__(self) -> _Noting:
        return self

    def __next__(self) -> Any:
        with self.busy:
            if self.marks.given >= self.due:
                self._note()
            try:
                item = next(self.iterator)
            except BaseException:
                self.holder = None  # its state may be the next epoch's by now
                raise
            if self.inputs is not None and (self.to_reach or self.fresh_point):
                self._look_at(self.inputs)
            self.marks.given += 1
            return item

    def _look_at(self, inputs: OwnInputs) -> None:
        """A pass that starts from a point is compared after its first item, so that counts."""
        then, point, self.to_reach, self.fresh_point = self.to_reach, self.fresh_point, None, None
        if point is not None:
            point["read"] = inputs.positions() or None
        if then:
            inputs.require_reached(then, self.name)

    def note_if_idle(self) -> None:
        if self.busy.acquire(blocking=False):
            try:
                self._note()
            finally:
                self.busy.release()

    def _note(self) -> None:
        if self.holder is None or self.noted == self.marks.given:
            return
        self.noted, self.due = self.marks.given, self.marks.given + NOTE_EVERY
        try:
            self.fresh_point = _point(self.holder, self.inputs)
            self.marks.note(self.fresh_point)
        except Exception as error:  # nobody has asked for it, and an earlier restart point will do
            pass_on_interrupt(error)
