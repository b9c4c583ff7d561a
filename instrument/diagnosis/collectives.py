"""Whom a rank waits for in collectives, worked out from the totals of the other ranks.

That time is never the rank's own wait for data. In `fullsync` and our loader it is measured. In a
collective of the loop's, such as DDP's, it shows as own time that a starved rank does not have.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from instrument.diagnosis import accounts, thresholds, wording
from instrument.diagnosis.accounts import Reason
from instrument.diagnosis.findings import Finding
from instrument.diagnosis.verdict import Judged

STEP = Reason("step")
MOST_RANKS_NAMED = 6


@dataclass(frozen=True)
class RankWait:
    rank: int  # that is waited for
    kind: str  # of that rank's cause, or "step" for its loop's own work
    stage: str | None
    share: float  # of the waiting rank's time


class Ranks(dict[int, Judged]):
    """One loop on all of its ranks. The ranks to wait for are None if none has a verdict."""

    def _judged(self) -> list[int]:
        return [rank for rank, each in self.items() if not each.lacks]

    @functools.cached_property
    def last_to_fullsync(self) -> int | None:
        return min(self._judged(), key=lambda n: _in_fullsync(self[n]), default=None)

    @functools.cached_property
    def most_starved(self) -> int | None:
        return max(self._judged(), key=lambda n: _for_data(self[n]), default=None)


def waits_of(loop: Judged, ranks: Ranks) -> list[RankWait]:
    """Largest first."""
    rank, shares = _waits(loop, ranks)
    return [
        RankWait(rank, kind, key and ranks[rank].scope.catalog.sites[key].name, share)
        for (kind, key), share in shares.items()
    ]


def _waits(loop: Judged, ranks: Ranks) -> tuple[int, accounts.Waits]:
    rank = ranks.last_to_fullsync if loop.measured.collective_ns else ranks.most_starved
    if rank is None or loop.lacks or not _keep_in_step(loop, ranks[rank]):
        return 0, {}
    if loop.measured.collective_ns:
        waited = _in_fullsync(loop) - _in_fullsync(ranks[rank])
    else:
        waited = min(_own(loop) - _own(ranks[rank]), _for_data(ranks[rank]) - _for_data(loop))
        if not loop.measured.sums.looks_with_cuda:  # a wait for a GPU spins
            waited = min(waited, loop.measured.flow.loop.measured - loop.measured.flow.loop.cpu)
    if waited < thresholds.WAITED_FOR * (_own(loop) + _for_data(loop)):
        return 0, {}
    for_data = min(waited, max(0.0, _for_data(ranks[rank]) - _for_data(loop)))
    waits = accounts.combined(
        accounts.spread(ranks[rank].counted, for_data), {STEP: waited - for_data}
    )
    return rank, accounts.scaled(waits, 1 / (_own(loop) + _for_data(loop)))


def _keep_in_step(loop: Judged, other: Judged) -> bool:
    if loop.measured.collective_ns:
        return True
    figures = [(_steps(each), _own(each) + _for_data(each)) for each in (loop, other)]
    return all(abs(a - b) <= thresholds.IN_STEP * max(a, b) for a, b in zip(*figures, strict=True))


def _steps(loop: Judged) -> int:
    return max(1, loop.measured.steps)


def _own(loop: Judged) -> float:
    return (loop.total_ns - loop.wait_ns) / _steps(loop)


def _for_data(loop: Judged) -> float:
    return loop.wait_ns / _steps(loop)


def _in_fullsync(loop: Judged) -> float:
    return loop.measured.collective_ns / _steps(loop)


def findings_of(loops: Mapping[int, Judged], ranks: Ranks) -> Iterator[Finding]:
    """For `loops`, which are some of `ranks`. Those that wait for the same share a finding."""
    alike: dict[tuple[int, str], dict[int, float]] = defaultdict(dict)
    for number, loop in loops.items():
        rank, shares = _waits(loop, ranks)
        if sum(shares.values()) > thresholds.NOTABLE:
            first = next(iter(shares))
            what = "the slower step" if first == STEP else wording.name_of(first, ranks[rank])
            alike[rank, what][number] = sum(shares.values())
    measured = any(loop.measured.collective_ns for loop in loops.values())
    place = min((loop.measured.meeting_place for loop in ranks.values()), default="")
    for (rank, what), waiting in alike.items():
        share = f"{sum(waiting.values()) / len(waiting):.0%} of the time"
        where = f"{share} in {place}" if measured else f"up to {share} in collectives"
        yield Finding(
            "collective", f"{_wait(list(waiting))} {where}, mostly for {what} on rank {rank}."
        )
    least = min((e.measured.collective_ns / (e.total_ns or 1) for e in ranks.values()), default=0)
    if least > thresholds.NOTABLE and not any(loop.lacks for loop in loops.values()):
        why = (
            "No one rank is late: they are slow in turn, or a step is too short for an all-reduce."
            if len(ranks) > 1
            else "Load the other ranks' profiles with this one to see what it waits for."
        )
        who = "Every rank" if len(ranks) > 1 else "This rank"
        yield Finding("collective", f"{who} waits {least:.0%} of the time in {place}. {why}")


def _wait(ranks: list[int]) -> str:
    if len(ranks) > MOST_RANKS_NAMED:
        return f"{len(ranks)} ranks wait"
    *others, last = map(str, ranks)
    return f"Ranks {', '.join(others)} and {last} wait" if others else f"Rank {last} waits"
