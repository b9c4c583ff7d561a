"""Where the whole of a loop's time goes: its wait, and the lines that were traced in between."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass

from instrument.analysis.lines import Line, lines_of, own_first
from instrument.diagnosis import thresholds, wording
from instrument.diagnosis.verdict import Judged
from instrument.reading.catalog import SiteSummary
from instrument.reading.tallies import STEP

KINDS = ("data", "copy", "forward", "backward", "optimizer", "collective", "other")
MOST_LINES = 5
_Place = tuple[str, int, str]  # a file, a line and its text


@dataclass(frozen=True)
class StepPart:
    kind: str
    share: float
    lines: list[Line]  # their shares are of the loop's time too


def step_parts(loop: Judged) -> list[StepPart]:
    """Largest first. The shares sum to 1."""
    if loop.total_ns <= 0:
        return []
    own = loop.accounts.own_ns / loop.total_ns
    times = _own_times(loop)
    whole = sum(each.total() for each in times.values())
    shares = {
        kind: Counter({place: own * ns / whole for place, ns in places.items()})
        for kind, places in times.items()
    }
    shares["data"] = _waited_lines(loop, 1 - own)
    parts = [
        StepPart(kind, places.total(), _lines(places)) for kind, places in shares.items() if +places
    ]
    return sorted(parts, key=lambda part: -part.share)


def _own_times(loop: Judged) -> dict[str, Counter[_Place | None]]:
    times: dict[str, Counter[_Place | None]] = defaultdict(Counter)
    site = _traced_site(loop)
    for process, _ in site.by_process:
        for name, tally in process.tallies.beginning(site.key, STEP):
            kind, number, file = [*name.split(":", 2), "", ""][:3]
            place = (file, int(number), tally.note) if file and number.isdecimal() else None
            times[kind if kind in KINDS[1:] else "other"][place] += max([0, *tally.numbers[:1]])
    gaps, steps = site.totals.sums.gaps, max(1, loop.measured.steps)
    for wrapper in loop.measured.wrappers:
        if not wrapper.is_loading and not wrapper.site.totals.sums.gaps_with_a_module:
            costliest = next(iter(lines_of(wrapper.site)), None)
            place = (costliest.file, costliest.line, costliest.text) if costliest else None
            times["other"][place] += round(wrapper.ns / steps * gaps)
    # The traced steps may have missed a rare and long one.
    seen, expected = (
        sum(each.total() for each in times.values()),
        loop.accounts.own_ns / steps * gaps,
    )
    if seen <= thresholds.TRACED_STEPS_SUFFICE * expected:
        times["other"][None] += max(1, round(expected - seen))
    return times


def _traced_site(loop: Judged) -> SiteSummary:
    """Where a loop zips several loaders, the step lies after the last one's call."""
    if loop.measured.handed_on:
        return loop.root.part("thread") or loop.root
    if not loop.root.totals.sums.loop_wait_ns:
        return loop.root
    steps = loop.root.totals.sums.steps
    alike = [each for each in loop.scope.roots if abs(each.totals.sums.steps - steps) <= 1]
    return max(alike, key=lambda each: each.totals.sums.gaps_ns / max(1, each.totals.sums.gaps))


def _waited_lines(loop: Judged, share: float) -> Counter[_Place | None]:
    waits, places = loop.accounts.counted(loop.recurring), Counter[_Place | None]()
    for (kind, key), ns in waits.items():
        if kind in ("stage", "sampler") and key is not None:
            for line in lines_of(loop.scope.catalog.sites[key]):
                places[line.file, line.line, line.text] += line.share * ns / loop.total_ns  # type: ignore[assignment]
    places[None] = max(0, share - places.total())  # type: ignore[assignment]
    return places


def _lines(places: Counter[_Place | None]) -> list[Line]:
    largest = [
        (at, share)
        for at, share in places.most_common()
        if at and share >= thresholds.SMALLEST_PART
    ]
    return [Line(file, line, share, text) for (file, line, text), share in largest[:MOST_LINES]]


def sentences(parts: list[StepPart], loop: Judged) -> list[str]:
    """For the report. Lines are shown if they are neither the model's nor those of the wait."""
    others = [line for part in parts if part.kind in ("other", "copy") for line in part.lines]
    notable = own_first(line for line in others if line.share > thresholds.NOTABLE)
    if not notable and (loop.starved or {part.kind for part in parts} <= {"data", "other"}):
        return []
    shares = [_share(part, loop) for part in parts if part.share >= thresholds.SMALLEST_PART]
    return [f"A step: {', '.join(shares)}.", *(f"  {wording.line(each)}" for each in notable)]


def _share(part: StepPart, loop: Judged) -> str:
    """The host's wait is longer than the verdict's by what the device hid."""
    if part.kind != "data":
        return f"{part.kind} {part.share:.0%}"
    hidden = part.share - loop.wait_fraction
    more = f" (and {hidden:.0%} while the device was busy)" * (hidden >= thresholds.SMALLEST_PART)
    return f"data {loop.wait_fraction:.0%}{more}"
