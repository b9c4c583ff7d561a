"""What a self-sizing stage stores of its choice: a tally of its size, its buffer and the reason."""

from collections.abc import Iterable, Sequence
from enum import IntEnum

SIZING = "sizing"
STAYS = "stays"  # a tally whose note says why a loader has no workers


class Why(IntEnum):
    """Profiles store the numbers."""

    STARTING = 0
    WAITING = 1
    FED = 2
    CORES = 3
    GIL = 4
    NO_GAIN = 5
    MEMORY = 6
    MOST = 7
    BURSTS = 8
    SLOW_SOURCE = 9
    # Only for a loader:
    GIVEN = 10
    CHEAP = 11
    IN_PROCESS = 12
    UNSAFE = 13
    SHARES = 14
    ONE_STREAM = 15


def largest(tallies: Iterable[Sequence[int] | None]) -> tuple[int, int, int]:
    """Among the processes that ran the stage. Zeros if none has stored its choice."""
    whole = ((each[0], each[1], each[2]) for each in tallies if each and len(each) >= 3)
    return max(whole, default=(0, 0, 0))
