"""Which of its items a resumed pass is asked for."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import chain, count
from typing import NamedTuple

AT_ANOTHER_SIZE = (
    "Finish this epoch at the old size, or call set_epoch() and begin the next one without the "
    "state. The states of datapipes.DataLoader load at any size"
)


class ResumeError(ValueError):
    """A state does not fit this pipeline, its data or this job. The message names the difference.

    >>> from datapipes import IterableWrapper
    >>> state = iter(IterableWrapper(range(9)).batch(2)).state_dict()
    >>> iter(IterableWrapper(range(9)).batch(3)).load_state_dict(state)  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    datapipes.resuming.demand.ResumeError: ... batch_size was 2, and is now 3...
    """


class Demand(NamedTuple):
    """The items at the sorted positions `wanted`, which refill a buffer, and all from `start`."""

    wanted: Sequence[int] = ()
    start: int = 0

    @property
    def first(self) -> int:
        return self.wanted[0] if self.wanted else self.start

    def positions(self) -> Iterator[int]:
        return chain(self.wanted, count(self.start)) if self.wanted else count(self.start)

    def after(self, offset: int) -> Demand:
        """For items that are numbered from `offset`."""
        later = self.wanted[bisect_left(self.wanted, offset) :]
        return Demand([each - offset for each in later], max(0, self.start - offset))

    def within(self, length: int | None) -> Demand:
        if length is None or self.start <= length:
            return self
        return Demand(self.wanted[: bisect_left(self.wanted, length)], length)


EVERYTHING = Demand()
