"""The sentences for one thread that makes no progress."""

from __future__ import annotations

import os

from instrument.base.text import duration
from instrument.reading import stalls
from instrument.reading.catalog import Catalog, SiteSummary
from instrument.reading.stalls import Place, Stall
from instrument.reading.totals import Process

MOST_LINES = 4
_DECORATORS = ("wrapper", "wrapped", "inner")


def all_in(catalog: Catalog) -> list[tuple[Process, Stall]]:
    """Those that are stuck themselves come before those that wait for them."""
    found = [(p, stall) for p in catalog.processes if p.standing for stall in p.standing.stalls]
    return sorted(found, key=lambda each: _order(each[0], each[1], catalog))


def _order(process: Process, stall: Stall, catalog: Catalog) -> tuple[int, ...]:
    site = _innermost(stall, catalog)
    in_a_collective = site is not None and site.definition.collective
    is_loading = (stall.in_a_stage and not in_a_collective) or process.worker is not None
    kind = 2 if not is_loading else 1 if _waits_for_workers(stall, catalog) else 0
    return kind, process.rank or 0, stall.retry is None, process.worker or 0


def _innermost(stall: Stall, catalog: Catalog) -> SiteSummary | None:
    sites = [catalog.sites[key] for key in stall.sites if key in catalog.sites]
    stages = [site for site in sites if site.is_stage or site.definition.work_of]
    return next(reversed(stages or sites), None)


def _waits_for_workers(stall: Stall, catalog: Catalog) -> bool:
    site = _innermost(stall, catalog)
    return bool(site and site.definition.queue and site.definition.workers and not stall.is_busy)


def manner(stall: Stall) -> str:
    return {True: "busy", False: "blocked", None: "stuck"}[stall.is_busy]


def doing(process: Process, stall: Stall, catalog: Catalog) -> str:
    """As in "busy for 94 s in Frames, on sample 17"."""
    goes_on = process.standing and process.standing.state == stalls.RUNNING
    least = "" if goes_on and not stall.was_cut_short else "at least "
    how_long, site = f"for {least}{duration(stall.ns)}", _innermost(stall, catalog)
    if site is None or not stall.in_a_stage:
        where = "outside any stage" if process.worker is None else "before its first batch"
        return f"{manner(stall)} {how_long} {where}" + (f", in {site.name}" if site else "")
    if _waits_for_workers(stall, catalog):
        return f"waiting {how_long} in {site.name} for its workers"
    sample = "" if stall.item is None else f", on item {stall.item:,}"
    if stall.sample is not None:
        sample = f", {'after' if stall.sample_is_earlier else 'on'} sample {stall.sample}"
    return f"{manner(stall)} {how_long} in {site.name}{sample}"


def at_line(stall: Stall) -> str:
    own = next((frame for frame in stall.stack if frame.is_the_programs), None)
    place = stall.retry.place if stall.retry else own or next(iter(stall.stack), None)
    return "" if place is None else f", at {_spot(place)}"


def details(process: Process, stall: Stall, catalog: Catalog) -> list[str]:
    """What it does, and then its lines, the innermost first."""
    first = doing(process, stall, catalog)
    lines = [f"{first[0].upper()}{first[1:]}{', until an exception came' * stall.was_cut_short}."]
    threads = process.standing.stalls if process.standing else []
    if stall.holds_gil:
        lines.append("It holds the GIL and stays at one instruction, as in a native call.")
    elif holder := next((each for each in threads if each.holds_gil), None):
        lines.append(f"It cannot run, as thread {holder.thread or holder.tid} holds the GIL.")
    if retry := stall.retry:
        message = f" ({retry.message})" if retry.message else ""
        lines.append(
            f"A retry loop in {_function(retry.place)} swallows {retry.error}{message} again and "
            f"again. It comes from {_spot(retry.place)}."
        )
    elif (inner := catalog.sites.get(stall.inner_site or "")) is not None:
        lines.append(f"Within that call, calls of {inner.name} still begin and end.")
    return lines + [f"  {_line(frame)}" for frame in _frames(stall, catalog)]


def _frames(stall: Stall, catalog: Catalog) -> list[Place]:
    """The program's own, after the library call that they are in and where that has got to."""
    own = [frame for frame in stall.stack if frame.is_the_programs]
    if not own:
        return stall.stack[:MOST_LINES]
    inside = stall.stack[: stall.stack.index(own[0])]
    if _waits_for_workers(stall, catalog):
        return own[:1]
    called = [frame for frame in inside if _function(frame) not in _DECORATORS][-1:]
    shown = [*inside[: int(stall.is_still)], *called, *own[:MOST_LINES]]
    if stall.retry and stall.retry.place.is_the_programs:  # a look may have found its handler
        shown = shown if stall.retry.place in shown else [stall.retry.place, *own[1:MOST_LINES]]
    return list(dict.fromkeys(shown))


def _function(place: Place) -> str:
    return place.function.rpartition("<locals>.")[2]


def _spot(place: Place) -> str:
    parts = place.file.split(os.sep)[-1 if place.is_the_programs else -2 :]
    return os.sep.join(parts) + (f":{place.line}" if place.line else "")


def _line(place: Place) -> str:
    return f"{_spot(place)} in {_function(place)}" + (f": {place.text}" if place.text else "")
