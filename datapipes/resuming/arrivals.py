"""The order in which an unordered parallel map delivers, which a resumed pass must repeat.

A later stage may hold those items back, or read some of them again to find its own place.
"""

from __future__ import annotations

import threading
from array import array
from collections import deque

from datapipes.resuming.demand import Demand
from datapipes.resuming.place import Place, Restart

MOST_REMEMBERED = 1 << 21


class Arrivals:
    """Tasks are known by their index in this pass, and inputs by their position in the source."""

    def __init__(self, at: Place) -> None:
        self._lock = threading.Lock()
        self._first, self._order = at.get("given", 0), array("q", at.get("order", ()))
        self._pending, self._taken = set(at.get("pending", ())), at.get("taken", 0)
        known = range(at.demand.start, self._first + len(self._order))
        again = [self._order[each - self._first] for each in (*at.demand.wanted, *known)]
        demand = Demand(sorted({*again, *self._pending}), self._taken)
        index_of = {origin: index for index, origin in enumerate(demand.wanted)}
        self._due = deque(map(index_of.__getitem__, again))
        self._upcoming = demand.positions()
        self._origins: dict[int, int] = {}
        self.input, self._name = at.next_input(), at.name
        at.mark = self._mark
        self.demand = demand

    def due(self) -> int | None:
        """The task that must be delivered next, or None for any."""
        return self._due[0] if self._due else None

    def took(self, index: int) -> None:
        origin = self._origins[index] = next(self._upcoming)
        with self._lock:
            if origin >= self._taken:
                self._pending.add(origin)
                self._taken = origin + 1

    def gave(self, index: int) -> None:
        origin = self._origins.pop(index)
        if self._due:
            self._due.popleft()
            return
        with self._lock:
            self._order.append(origin)
            self._pending.discard(origin)
            if len(self._order) == MOST_REMEMBERED:
                del self._order[: MOST_REMEMBERED // 2]
                self._first += MOST_REMEMBERED // 2

    def _mark(self, position: int) -> Restart:
        with self._lock:
            if position < self._first:
                reason = f"a later stage needs more than its last {MOST_REMEMBERED // 2:,} items"
                return {"refused": f"{self._name} cannot resume with ordered=False: {reason}"}, ()
            order = self._order[position - self._first :].tolist()
            pending, taken = sorted(self._pending), self._taken
        own = {"given": position, "order": order, "pending": pending, "taken": taken}
        return own, [(self.input, min([*order, *pending, taken]))]
