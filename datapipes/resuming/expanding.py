"""A pipe that yields many items for each that it takes, such as `flatmap` or a reader."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from os.path import basename
from typing import Any

from _native.pipes.combinators import Expand
from _native.pipes.restart_points import RestartPoints
from datapipes.core.failures import Kinds
from datapipes.core.graph import registered
from datapipes.core.pipe import is_pipe
from datapipes.core.sets import in_one_order
from datapipes.epoch.upstream import upstream_of
from datapipes.resuming.demand import EVERYTHING, Demand, ResumeError
from datapipes.resuming.place import Input, Place, Restart
from datapipes.resuming.sizes import identity, old_name
from instrument.base.urls import without_secrets


def expanding(at: Place, source: Iterable[Any], fn: Callable[[Any], Any]) -> Iterator[Any]:
    """Everything in `fn(item)`. Where that is a pipe, it resumes as one."""
    given, taken, saved = at.get("given", 0), at.get("taken", 0), at.get("inner")
    items = at.input(source, Demand((), taken))
    marks, before = RestartPoints(given, taken, saved, ring=8), items.place
    done = 0  # of the pipe that it had begun
    if saved is not None:
        done = min(at.demand.first - given, saved["passes"]["0"].get("length", at.demand.first))
    marks.given += done
    if at.demand.start > given and at.epoch.old is None:
        from datapipes.resuming import repeatable

        fn = repeatable.expanding(fn, at.name)

    def enter(result: Any) -> Iterator[Any]:
        nonlocal saved
        if saved is not None:
            place, saved = _resumed(result, saved, at, taken), None
            marks.note(place, held=1, ahead=-done)
            return iter(Input(result, place, Demand((), done)))
        if not is_pipe(result):
            marks.note(held=1)
            return iter(in_one_order(result))  # type: ignore[no-any-return]
        place = at.inner(result, marks.taken - 1, Place())
        iterator = iter(Input(result, place, EVERYTHING))
        marks.note(place, held=1)
        return iterator

    def mark(position: int) -> Restart:
        given, taken, inner = marks.before(position)
        own = {"given": given, "taken": taken, "inner": inner}
        if type(inner) is Place and inner.upstream is not None:
            from datapipes.resuming import snapshots

            own["inner"] = snapshots.take(inner, position - given, inner.upstream)
        return own, [(before, taken)]

    at.mark = mark
    return at.select(Expand(items, fn, marks, False, enter), marks.given)


def _resumed(pipe: Any, saved: dict[str, Any], at: Place, position: int) -> Place:
    from datapipes.resuming import snapshots

    other = ResumeError(f"the function of {at.name} builds another pipe than in the state")
    if not is_pipe(pipe):
        raise other
    registered(pipe)
    place, shared = snapshots.places(saved, upstream := upstream_of(pipe))
    at.inner(pipe, position, place)
    if "carried" not in saved:
        saved = at.epoch.old.converted(saved, pipe)
    if len(upstream.counters) != len(saved["carried"]):
        raise other
    snapshots.start(saved, upstream, shared, at.whole)
    return place


class Spot:
    """For a reader: where to start in this file, and a way to note later places in it."""

    def __init__(self, marks: RestartPoints, start: Any, catches: Kinds) -> None:
        self.marks, self.start, self.catches = marks, start, catches
        self.file: list[Any] = []

    def open(self, name: str, stream: Any) -> Any:
        """What was last given to `note` for this file before the state was taken, or None."""
        self.file = identity(name, stream)
        start, self.start = self.start, None
        if start is None:
            self.note(None)
            return None
        stored, size = start["file"]
        then = [without_secrets(stored), size]
        is_same = basename(then[0]) == basename(self.file[0]) and size == self.file[1]
        if not is_same and [stored, size] != [old_name(name), self.file[1]]:
            was, now = (f"{each[0]!r} of {each[1]} bytes" for each in (then, self.file))
            raise ResumeError(f"the state was taken in {was}, and the file is now {now}")
        return start["within"]

    def note(self, within: Any) -> None:
        """All items before `within` have been yielded, and none after."""
        self.marks.note({"file": self.file, "within": within}, held=1)

    def note_end(self) -> None:
        """The next item is the file's last."""
        self.marks.note(ahead=1)


def reading(
    at: Place,
    source: Iterable[Any],
    read: Callable[[Any, Spot], Any],
    numbered: bool = False,
) -> Iterator[Any]:
    """Everything in `read(item, spot)`."""
    items, marks = at.follow(source)
    spot = Spot(marks, at.get("extra"), at.catches)
    return at.select(Expand(items, lambda item: read(item, spot), marks, numbered), marks.given)
