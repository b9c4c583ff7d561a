"""Passes over the user's own code: by replay, or by the state that it keeps itself."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from itertools import repeat
from types import GeneratorType
from typing import Any

from _native.pipes.combinators import Wrap
from _native.pipes.restart_points import RestartPoints
from _native.system.errors import pass_on_interrupt
from datapipes.core.pipe import is_pipe
from datapipes.resuming.place import Place, Restart
from datapipes.resuming.upstream import has_state

NOTE_EVERY = 64  # items; a later stage that holds some back needs a state from before them
UNORDERED = (
    "it would be replayed, and a parallel_map with ordered=False before it never comes in the same "
    "order again. Give it state_dict() and load_state_dict(), or use ordered=True"
)


def begin(holder: Any, iterate: Callable[[Any], Any], at: Place, of_a_pipe: bool = True) -> Any:
    """The iterator of a pass over `holder`, which `iterate(holder)` starts."""
    at.covers = True
    if has_state(holder) and not hasattr(type(holder), "__next__"):
        if (state := at.get("own")) is not None:
            holder.load_state_dict(_copy(state))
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
            iterator.load_state_dict(_copy(at.get("own")))
        if of_a_pipe and not at.is_input:
            at.keeps_its_own = True
            return iterator
        return _noted(iterator, iterator, at, False)
    if at.upstream is not None and at.upstream.unordered:
        refuse(at, UNORDERED)
    return at.select(calls_of(iterator), 0) if at.demand.start else iterator


def calls_of(iterator: Any) -> Iterator[Any]:
    """`iter()` on a pipe that is its own iterator would start it again."""
    return map(next, repeat(iterator)) if is_pipe(iterator) else iterator


def refuse(at: Place, reason: str) -> None:
    mark: Restart = {"refused": f"{at.name} cannot resume: {reason}"}, ()
    at.mark = lambda position: mark if position else ({}, ())


def _copy(state: Any) -> Any:
    import copy

    return copy.deepcopy(state)


def _asking(holder: Callable[[], Any], place: Callable[[], Any]) -> Callable[[int], Restart]:
    """The last stage is only ever asked where it stands now."""

    def mark(position: int) -> Restart:
        over = bool(place().ended_as or place().get("over"))
        return {"given": position, "own": _copy(holder().state_dict()), "over": over}, ()

    return mark


def _noted(holder: Any, iterator: Iterator[Any], at: Place, of_a_pipe: bool) -> Iterator[Any]:
    marks = RestartPoints(at.get("given", 0), 0, at.get("own"), ring=4)
    noting = _Noting(holder, iterator, marks)
    alive = weakref.ref(noting)

    def mark(position: int) -> Restart:
        if (current := alive()) is not None and position == marks.given:
            current.note_if_idle()
        given, _, state = marks.before(position)
        return {"given": given, "own": _copy(state)}, ()

    is_last = of_a_pipe and not at.is_input
    at.mark = _asking(weakref.ref(holder), weakref.ref(at)) if is_last else mark
    return at.select(Wrap(lambda: noting), marks.given)


class _Noting:
    def __init__(self, holder: Any, iterator: Iterator[Any], marks: RestartPoints) -> None:
        self.holder, self.iterator, self.marks = holder, iterator, marks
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
            self.marks.given += 1
            return item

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
            self.marks.note(_copy(self.holder.state_dict()))
        except Exception as error:  # nobody has asked for it, and an earlier restart point will do
            pass_on_interrupt(error)
