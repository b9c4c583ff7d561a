"""How large a self-sizing stage should be. Plain numbers in and out, with no clock."""

from __future__ import annotations

import math
from typing import NamedTuple

from instrument.base.sizes import Why

STARVED, FED = 0.03, 0.01  # shares of the time that the consumer waits
FULL = 0.88  # of the cores
WORTH_IT = 1.06  # the least gain for which more workers stay
CHANGED = 2.5  # an item's cost is that many times what it was
MOST_GROWTH, HEADROOM = 8, 1.5
PLAINLY_STARVED, PLAIN_GAIN = 0.85, 3  # beyond any noise, however short the window
FEWEST_ITEMS = 3  # in a whole window
PATIENCE = 3  # windows before shrinking
FIRST_REST = 25  # windows before trying again what did not help; then four times as many


class Window(NamedTuple):
    """What was measured at one size, in seconds."""

    seconds: float
    items: int
    waited: float  # by the consumer
    busy: float  # the calls together
    cpu: float

    @property
    def cores(self) -> float:
        return self.cpu / self.seconds

    @property
    def rate(self) -> float:
        return self.items / self.seconds


class Room(NamedTuple):
    """What the budget leaves this stage."""

    cores: float
    workers: int  # for which there is memory


class PoolSizer:
    """Grows while the consumer waits and growing helps, and shrinks to what a fed one needs."""

    def __init__(self, size: int, most: int, share_a_gil: bool) -> None:
        self.size, self.most, self.share_a_gil = size, most, share_a_gil
        self.why = Why.STARTING
        self._tried_from: tuple[int, Window] | None = None
        self._usual: Window | None = None
        self._rest, self._next_rest, self._fed = 0, FIRST_REST, 0
        self._headroom, self._has_shrunk = HEADROOM, False

    def is_plain(self, window: Window) -> bool:
        """Whether a window that is still short already shows that there are too few workers."""
        if window.items < self.size or window.waited < PLAINLY_STARVED * window.seconds:
            return False
        if self._tried_from is None:  # one worker's calls follow each other, so any few will do
            return self.size == 1 and self.why is Why.STARTING
        return window.cores < 0.4 and window.rate > PLAIN_GAIN * self._tried_from[1].rate

    def update(self, window: Window, room: Room) -> int:
        if self._tried_from is not None and not self._has_helped(window, room):
            return self.size
        if self._has_changed(window):
            self._start_again(window, room)
        elif self.size > max(1, room.workers):
            self._resize(max(1, room.workers), Why.MEMORY)
        elif window.waited > STARVED * window.seconds:
            self._grow(window, room)
        else:
            self._shrink(window)
        return self.size

    def _resize(self, size: int, why: Why) -> None:
        if size != self.size:
            self._usual, self._fed = None, 0
        self.size, self.why = size, why

    def _has_helped(self, window: Window, room: Room) -> bool:
        assert self._tried_from is not None
        (size, before), self._tried_from = self._tried_from, None
        # The cores in use show a gain whatever the machine's speed does meanwhile.
        by_rate, by_cores = window.rate / before.rate, window.cores / max(0.01, before.cores)
        gain = by_cores if before.cores > 0.75 else by_rate
        if 0.4 < before.cores <= 0.75:
            gain = max(by_rate, by_cores)
        if gain >= WORTH_IT or window.waited < FED * window.seconds:
            return True
        limit = Why.NO_GAIN
        if before.cores > FULL * room.cores:
            limit = Why.CORES
        elif self.share_a_gil and 0.7 < before.cores < 1.3:
            limit = Why.GIL
        self._resize(size, limit)
        self._usual = before  # in case it was the work that changed
        if before.items >= FEWEST_ITEMS:  # or they may just have been quick ones
            self._rest, self._next_rest = self._next_rest, 4 * self._next_rest
        return False

    def _has_changed(self, window: Window) -> bool:
        usual = self._usual = self._usual or window
        now, then = (each.busy / each.items for each in (window, usual))
        computes = max(window.cores, usual.cores) > 0.4
        work, was = (each.cpu / each.items for each in (window, usual))
        return _differs(now, then, 1.5 * CHANGED) or (computes and _differs(work, was, CHANGED))

    def _start_again(self, window: Window, room: Room) -> None:
        assert self._usual is not None
        computes_more = window.cpu / window.items > CHANGED * self._usual.cpu / self._usual.items
        self._usual, self._rest, self._next_rest = window, 0, FIRST_REST
        if computes_more and window.cores > 0.7 * min(1, room.cores):  # its many workers now fight
            self._resize(min(self.size, max(1, round(room.cores))), Why.STARTING)
        elif window.waited > STARVED * window.seconds:
            self._grow(window, room)

    def _grow(self, window: Window, room: Room) -> None:
        self._fed = 0
        limit = min(self.most, max(1, room.workers))
        if window.cores > FULL * room.cores:
            self.why = Why.CORES
        elif self._rest:
            self._rest -= 1
        elif self.size >= limit:
            self.why = Why.MOST if limit == self.most else Why.MEMORY
        else:
            # Threads may stop at one core, so that is tried before the others.
            cores = min(room.cores, 1.15) if self.share_a_gil and window.cores < 0.8 else room.cores
            wanted = 1.2 / max(0.01, 1 - window.waited / window.seconds)
            factor = min(MOST_GROWTH, wanted, cores / max(0.01, window.cores))
            size = min(limit, max(self.size + 1, math.ceil(self.size * max(1.25, factor) - 0.2)))
            if self._has_shrunk:  # too far
                self._headroom, self._has_shrunk = min(6, HEADROOM * self._headroom), False
            self._tried_from = self.size, window
            self._resize(size, Why.WAITING)

    def _shrink(self, window: Window) -> None:
        self.why = Why.FED
        needed = max(1, math.ceil(self._headroom * window.busy / window.seconds))
        is_spare = window.waited < FED * window.seconds and needed <= 0.75 * self.size
        self._fed = self._fed + 1 if is_spare else 0
        if self._fed >= PATIENCE:
            self._has_shrunk = True
            self._resize(max(needed, self.size // 2), Why.FED)


class KindChooser:
    """Tries processes once, when the GIL holds threads back, and keeps them if they are faster."""

    def __init__(self, may_move: bool, has_processes: bool) -> None:
        self.has_processes, self._may_try = has_processes, may_move and not has_processes
        self._to_beat: float | None = None

    def moves(self, window: Window, why: Why, room: Room) -> bool:
        if self._to_beat is not None:
            self.has_processes, self._to_beat = window.rate >= WORTH_IT * self._to_beat, None
            return not self.has_processes
        if self._may_try and why is Why.GIL and room.cores > 1:
            self.has_processes, self._may_try, self._to_beat = True, False, window.rate
            return True
        return False


def _differs(one: float, other: float, factor: float) -> bool:
    return one > factor * other or other > factor * one


class BufferSizer:
    """Doubles a queue that has been full and then empty, and trims one that never runs low."""

    def __init__(self, size: int) -> None:
        self.size, self.why = size, Why.STARTING
        self._was_full = self._has_shrunk = False
        self._floor, self._items, self._lowest = 2, 0, size

    def update(self, ready: int, was_full: bool, room: int) -> int:
        """The consumer found `ready` items, and took one that had waited for room."""
        self._was_full |= was_full
        self._items, self._lowest = self._items + 1, min(self._lowest, ready)
        if self.size > room:
            self._resize(max(1, room), Why.MEMORY)
        elif not ready and self._was_full:
            size = min(room, 2 * self.size)
            if self._has_shrunk:
                self._floor, self._has_shrunk = size, False
            self._resize(size, Why.BURSTS if size > self.size else Why.MEMORY)
        elif self._items >= max(64, 8 * self.size):
            size = max(self._floor, self.size - self._lowest // 2)
            if size <= 0.75 * self.size:
                self._has_shrunk = True
                self._resize(size, Why.FED)
            else:
                self._resize(self.size, Why.FED if self._lowest else Why.SLOW_SOURCE)
        return self.size

    def _resize(self, size: int, why: Why) -> None:
        self._was_full &= size == self.size and why is not Why.MEMORY
        self.size, self.why, self._items, self._lowest = size, why, 0, size
