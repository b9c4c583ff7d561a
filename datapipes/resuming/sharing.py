"""The place of a pass that several branches share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from _native.pipes.branches import Progress
from datapipes.epoch.opening import WholePass
from datapipes.epoch.upstream import Upstream
from datapipes.resuming.demand import Demand
from datapipes.resuming.place import Input, Place, Restart


class _Source(Input):
    shared: SharedPass

    def __iter__(self) -> Iterator[Any]:
        items: Iterator[Any] = self.shared.junction.checked(super().__iter__(), self.shared)
        return items


class SharedPass:
    whole: WholePass  # which began it
    laps: object = None  # of that run; None until a branch joins a resumed pass
    thread = 0

    def __init__(self, junction: Any, source: Place, saved: dict[str, Any] | None = None) -> None:
        self.junction, self.source, self.saved = junction, source, saved
        if saved is None:
            self.progress = Progress([(0, 0)] * junction.num_instances)
        else:
            self.progress = Progress(list(saved["starts"]), saved["taken"], saved["reached"])

    def items_of(self, source: Iterable[Any]) -> Input:
        items = _Source(source, self.source, Demand((), self.progress.taken))
        items.shared = self
        return items

    def mark(self, branch: int, position: int) -> Restart:
        given, taken = self._start_for(branch, position)
        return {"branch": branch, "given": given, "taken": taken}, ()

    def _start_for(self, branch: int, position: int) -> list[int]:
        progress, marks = self.progress, self.progress.marks[branch]
        taken = progress.taken  # read first: another thread may be adding to both
        if position >= marks.given:
            return [position, max(taken, progress.starts[branch][1])]
        return list(marks.before(position)[:2])

    def to_state(self, needs: dict[int, list[int]], upstream: Upstream) -> dict[str, Any]:
        """A branch that has not begun needs all. One that is read elsewhere goes on where it is."""
        progress, elsewhere = self.progress, []
        starts: list[list[int] | None] = []
        for branch, marks in enumerate(progress.marks):
            is_mine = (self.junction, branch) in upstream.owners
            if branch in needs:
                starts.append(needs[branch])
            elif progress.left[branch] or (is_mine and progress.opened[branch]):
                starts.append(None)
            else:
                starts.append(self._start_for(branch, marks.taken))
            if not is_mine:
                elsewhere.append(branch)
        taken = min(start[1] for start in starts if start)
        reached = max(progress.taken, progress.reached)
        return {"starts": starts, "elsewhere": elsewhere, "taken": taken, "reached": reached}

    def start(self, whole: WholePass) -> bool:
        """Make this the pass that the branches join, unless one that was resumed just now will do.

        That is so when branches with iterators of their own are resumed one after the other.
        """
        assert self.saved is not None
        passes, starts, elsewhere = (
            self.junction.passes(),
            self.saved["starts"],
            self.saved["elsewhere"],
        )
        mine = [branch for branch, start in enumerate(starts) if start and branch not in elsewhere]
        pending = passes.pending
        theirs = None if pending is None else pending.source.shared
        if theirs is not None and theirs.saved and elsewhere:
            waits = theirs.progress
            if not any(waits.opened[branch] for branch in mine):
                if all(waits.starts[branch][0] <= starts[branch][0] for branch in mine):
                    return True
                for branch in mine:
                    pending.leave(branch)
                alone = [start if branch in mine else None for branch, start in enumerate(starts)]
                self.progress = Progress(alone, self.saved["taken"], self.saved["reached"])
        self.whole, passes.pending = whole, self.junction.make_pass(self)
        return False
