"""Which rank the others wait for, and what that one is doing."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from instrument.base.text import duration
from instrument.diagnosis import deaths, stuck_threads, thresholds
from instrument.reading import stalls
from instrument.reading.catalog import Catalog
from instrument.reading.stalls import Stall, Standing
from instrument.reading.totals import Process

MOST_NAMED, MOST_NUMBERS = 3, 8
_C10D = "/torch/distributed/distributed_c10d.py"
_UNSEEN = "what may be a collective"  # on a GPU, the host waits at whichever line needs a result


class _Rank(NamedTuple):
    number: int
    process: Process
    standing: Standing
    stall: Stall | None  # of its loop
    collective: str | None
    loops: dict[str, tuple[int, int]]  # the steps and the finished passes of each


def collective_of(stall: Stall, catalog: Catalog) -> str | None:
    """The name of the call, if the thread is in one that needs the other ranks."""
    site = catalog.sites.get(stall.sites[-1]) if stall.sites else None
    if site is not None and site.definition.collective:
        return site.name
    if not stall.stack or not stall.is_still:
        return None
    file = stall.stack[0].file
    if "/torch/distributed/" in file and "/elastic/" not in file:
        public = [f for f in stall.stack if f.file.endswith(_C10D) and f.function[:1] != "_"]
        return (public or stall.stack[:1])[-1].function
    if file.endswith("/torch/nn/parallel/distributed.py"):
        return "DistributedDataParallel"
    return "the backward pass" if "/torch/autograd/" in file else None


def explain(catalog: Catalog) -> list[str]:
    """Sentences, or none unless some rank waits for another."""
    ranks = _ranks(catalog)
    waiting = [rank for rank in ranks if rank.collective]
    if not waiting:
        waiting = [
            rank._replace(collective=_UNSEEN)
            for rank in ranks
            if rank.stall and rank.stall.is_still and not rank.stall.in_a_stage
        ]
    elif len(ranks) == 1 and waiting[0].collective == "the backward pass":
        return []
    if not waiting:
        return []
    # Those whose pass has ended have gone on to some later collective, if to any.
    unlike = {repr(rank.loops): rank for rank in waiting}.values()
    behind = [a for a in waiting if not any(_has_ended_early(a, b) for b in unlike)] or waiting
    numbers, is_sure = {rank.number for rank in behind}, waiting[0].collective != _UNSEEN
    others = [rank for rank in ranks if rank.number not in numbers]
    causes = {each[0].rank: each for each in reversed(stuck_threads.all_in(catalog))}
    reasons = {e.number: _reason(e, behind[0], causes.get(e.number), catalog) for e in others}
    awaited = [rank for rank in others if reasons[rank.number]] or (others if is_sure else [])
    if not awaited:
        return _without_a_culprit(behind, len(ranks)) if is_sure else []
    lead = f"{_waits(behind)} for {_named(rank.number for rank in awaited)}."
    return [lead] + [
        f"Rank {rank.number} {reasons[rank.number] or _elsewhere(rank, behind[0])}."
        for rank in awaited[:MOST_NAMED]
    ]


def _ranks(catalog: Catalog) -> list[_Rank]:
    """Helpers inherit a rank's number, and a directory may hold earlier runs."""
    found: dict[int, dict[tuple[str, int], list[Process]]] = defaultdict(lambda: defaultdict(list))
    for process in catalog.processes:
        if process.rank is not None and process.worker is None and process.standing:
            found[process.rank][process.host, process.pid].append(process)
    return [
        max(
            (_rank(number, journals, catalog) for journals in found[number].values()),
            key=lambda rank: (bool(rank.loops), rank.standing.last_ns, bool(rank.collective)),
        )
        for number in sorted(found)
    ]


def _rank(number: int, journals: list[Process], catalog: Catalog) -> _Rank:
    standings = [each.standing for each in journals if each.standing]
    found = [stall for each in standings for stall in each.stalls]
    stall = max(
        (each for each in found if not each.is_background),
        key=lambda each: (bool(collective_of(each, catalog)), each.is_main, each.in_a_stage),
        default=None,
    )
    loops: dict[str, tuple[int, int]] = {}
    for site in (site for each in journals for site in each.sites):
        sums = site.totals.sums
        is_a_loop = sums.first_wait_ns or sums.steps
        if is_a_loop and site.definition.stage_id is not None:
            steps, passes = loops.get(site.key, (0, 0))
            loops[site.key] = steps + sums.steps + sums.first_steps, passes + sums.exhausted
    return _Rank(
        number, journals[0], standings[0], stall, stall and collective_of(stall, catalog), loops
    )


def _has_ended_early(rank: _Rank, other: _Rank) -> str | None:
    """The loop whose pass `rank` has finished, while `other` is within it."""
    for key, (steps, passes) in rank.loops.items():
        if key in other.loops and passes > other.loops[key][1] and steps <= other.loops[key][0]:
            return key
    return None


def _reason(
    rank: _Rank, waiter: _Rank, deepest: tuple[Process, Stall] | None, catalog: Catalog
) -> str | None:
    """What it does, if that explains why it does not come."""
    stall, state = rank.stall, rank.standing.state
    if stall and stall.in_a_stage and not rank.collective:
        process, cause = deepest or (rank.process, stall)
        who = "" if process.worker is None else f"its worker {process.worker} is "
        doing = stuck_threads.doing(process, cause, catalog)
        return f"waits for its data: {who}{doing}{stuck_threads.at_line(cause)}"
    gone = None
    if stall is None and state != stalls.RUNNING:
        assert waiter.stall is not None
        # If the job was ended as a whole, a rank that was still at work has ended too.
        if rank.standing.last_ns < waiter.stall.since_ns + thresholds.LEFT_EARLY * waiter.stall.ns:
            gone = {
                stalls.FINISHED: "has exited",
                stalls.FAILED: "has ended with an exception",
            }.get(state, deaths.cause_of(rank.process, catalog) or "has died")
    if key := _has_ended_early(rank, waiter):
        name, steps = catalog.sites[key].name, rank.loops[key][0]
        now = gone or _elsewhere(rank, waiter)
        return (
            f"has ended its pass over {name} after {steps:,} steps, while rank {waiter.number} is "
            f"still in its own after {waiter.loops[key][0]:,}. It {now}"
        )
    return gone


def _elsewhere(rank: _Rank, waiter: _Rank) -> str:
    if rank.stall is None:
        if waiter.stall and rank.standing.last_ns < waiter.stall.since_ns:
            return "has loaded nothing since, and is at other work or has been stopped"
        return "is not stuck: it goes on loading"
    place = stuck_threads.at_line(rank.stall)
    if rank.collective:
        return f"waits in {rank.collective}{place}"
    return f"is {stuck_threads.manner(rank.stall)} outside any collective{place}"


def _waits(ranks: Sequence[_Rank]) -> str:
    names = " or ".join(dict.fromkeys(rank.collective or "" for rank in ranks))
    longest = max(rank.stall.ns for rank in ranks if rank.stall)
    verb = "has" if len(ranks) == 1 else "have"
    who = _named(rank.number for rank in ranks).capitalize()
    return f"{who} {verb} waited {duration(longest)} in {names}"


def _without_a_culprit(waiting: Sequence[_Rank], known: int) -> list[str]:
    places: dict[tuple[str | None, str], list[int]] = defaultdict(list)
    for rank in waiting:
        assert rank.stall is not None
        own = next((frame for frame in rank.stall.stack if frame.is_the_programs), None)
        line = f" at {os.path.basename(own.file)}:{own.line}" if own else ""
        places[rank.collective, line].append(rank.number)
    if len(places) > 1:
        each = [f"{_named(ranks)} in {name}{line}" for (name, line), ranks in places.items()]
        return [f"The ranks wait in different collectives: {'; '.join(each[:MOST_NUMBERS])}."]
    which = "for a rank that is not in this profile"
    return [f"{_waits(waiting)}, {which}{', or for the network' if known > 1 else ''}."]


def _named(numbers: Iterable[int]) -> str:
    *most, last = map(str, numbers)
    if len(most) >= MOST_NUMBERS:
        most, last = most[: MOST_NUMBERS - 1], f"{len(most) + 2 - MOST_NUMBERS} more"
    return f"ranks {', '.join(most)} and {last}" if most else f"rank {last}"
