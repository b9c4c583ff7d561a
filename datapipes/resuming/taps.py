"""Decides which passes are looked at: to compare workers and ranks, and to check a replay."""

from __future__ import annotations

from datapipes.core.generators import Draws
from datapipes.core.graph import registered, sources_first, streams_of
from datapipes.core.pipe import Pipe
from datapipes.epoch import jobs
from datapipes.epoch.comparing import (
    ADVICE_FOR_A_SPLIT,
    FEW,
    Board,
    Exchange,
    Sink,
    Tap,
    Twins,
    number_for,
)
from datapipes.epoch.upstream import RANKS, WORKERS, upstream_of
from datapipes.resuming.demand import ResumeError
from datapipes.resuming.place import Place


def for_pass(pipe: Pipe, place: Place, is_scope: bool) -> Tap | None:
    upstream, epoch, whole = upstream_of(pipe), place.epoch, place.whole
    reader = place.reader if place.reader is not None and place.reader.wants_inputs() else None
    is_replayed = is_scope or pipe._iterates_users_code()
    if not (is_replayed or reader or epoch.alike or id(pipe) in whole.undivided):
        return of_root(pipe, place, None)
    tap = Tap(upstream.mapped, reader)
    tap.stays = is_scope and bool(
        upstream.random or upstream.partly_divided or upstream.opens_other_pipes or epoch.alike
    )
    # Laps may be many and short, so only 0, 1, 2, 4 and so on are compared.
    is_compared = not place.demand.start and all(lap.bit_count() < 2 for lap, _ in epoch.laps)
    decides = not (pipe._one_for_one or pipe._opens_inputs_itself) or not streams_of(pipe)
    if is_compared and epoch.alike and decides and whole.board is not None:
        number, job = whole.number_of(pipe), epoch.job
        rank, worker = (
            not epoch.alike & RANKS and job.rank,
            not epoch.alike & WORKERS and job.worker,
        )
        shape = number, registered(pipe).shape
        prefix = epoch.comparison, epoch.told, epoch.laps, epoch.side, rank, worker, shape
        advice = (ADVICE_FOR_A_SPLIT,) * epoch.is_split
        tap.sinks.append(whole.board.sink(prefix, number, place.name, *advice))
        if epoch.is_split and pipe._opens_other_pipes:
            tap.exact = tap.sinks[0]
        elif epoch.alike & WORKERS and is_replayed and not upstream.mapped:
            # Other hosts may have other folders or round otherwise, unlike this rank's workers.
            tap.exact = whole.board.sink((prefix, job.rank), number, place.name)
            tap.draws = Draws()
        tap.goes_on = True
    if is_compared and id(pipe) in whole.undivided:
        tap.twins = Twins(whole.board, (whole.number_of(pipe), epoch.laps), place.name)
    if is_replayed:
        if not (tap.sinks or tap.twins):
            tap.first = FEW
        tap.sinks.append(_replay_check(place))
    return of_root(pipe, place, tap if tap.sinks or tap.twins or reader else None)


def of_root(pipe: Pipe, place: Place, tap: Tap | None) -> Tap | None:
    """`tap`, which for a loop's own pass also compares its rank with the others."""
    board, epoch = place.whole.board, place.epoch
    if place.is_root and board is not None and not epoch.job.in_worker:
        tap = tap or Tap(False, None)
        tap.exchange = exchange_for([pipe], board, 0)
    return tap


def exchange_for(roots: list[Pipe], board: Board, turn: int) -> Exchange:
    pipes = [each for each, _ in sources_first(roots)]
    names = dict(enumerate(registered(each).name for each in pipes)) if len(roots) == 1 else {}
    filters = [each._identity[0] for each in pipes if each._levels() and hasattr(each, "_identity")]
    channel = filters[0] if filters else jobs.caller()
    return Exchange(channel, board, turn, lambda number: names.get(number, "A stage"))


def _replay_check(place: Place) -> Sink:
    facts = place.facts = dict(place.get("facts", {}))
    name = place.name

    def check(key: object, value: object) -> None:
        text, number = f"{number_for(key):x}", number_for(value) & 0xFFFF
        if facts.get(text, number) != number:
            raise ResumeError(
                f"{name} yields other items than before the state was taken, so the rest of this "
                "epoch would lose some and repeat others. Seed its random numbers from the epoch, "
                "move what changes items at random into a .map(), or give it state_dict() and "
                "load_state_dict()"
            )
        if len(facts) < FEW:
            facts[text] = number

    return check
