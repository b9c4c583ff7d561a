"""A stage's costliest lines, from the sample of its calls that were traced."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from instrument.reading.catalog import SiteSummary
from instrument.reading.tallies import LINE, UNDER
from instrument.reading.totals import Totals

MOST_LINES = 10
SMALLEST_SHARE = 0.005
MOST_OF_A_LINE = 0.5
_OURS = ("instrument", "datapipes", "export")
# By the path alone, as a profile must read the same on any machine.
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/([^/.]+)|.*/lib/python3[\d.]*t?/|<frozen ")
DOUBT_OF_ESTIMATE = 0.7  # of what the tracer takes its events to cost
DOUBT_OF_MEAN = 0.03  # of the calls' mean time, however many there are, as machines drift


@dataclass(frozen=True)
class Line:
    file: str
    line: int
    share: float  # of the stage's own time
    text: str  # empty if the source could not be read
    transform: str | None = None  # the library's transform that a chain ran for this line
    inside: str | None = None  # for a library's line, the functions that take most of its time

    @property
    def library(self) -> str | None:
        """The package that it is in; None for the program's own."""
        if installed := _INSTALLED.match(self.file):
            return installed[1] or "Python"
        return "a library" if self.inside else None

    @property
    def remark(self) -> str:
        """What follows its text."""
        parts = [f"in {self.transform}"] * bool(self.transform)
        parts += [f"mostly in {self.inside}"] * bool(self.inside)
        return f"  ({', '.join(parts)})" if parts else ""


def own_first(lines: Iterable[Line]) -> list[Line]:
    """The program's own lines are those that the user can change."""
    return sorted(lines, key=lambda line: line.library is not None)


def lines_of(stage: SiteSummary) -> list[Line]:
    """Largest first. A line's time is without that of the program's own functions under it."""
    site = stage.work if stage.work and stage.definition.queue == "pool" else stage
    sums = site.totals.sums
    if not sums.traced_calls:
        return []
    factor = correction(site.totals)
    times: Counter[str] = Counter()
    texts, outside = {}, sums.traced_ns - factor * sums.slowed_ns
    for process, _ in site.by_process:
        for name, tally in process.tallies.beginning(site.key, LINE):
            ns, slowed_ns = [*tally.numbers, 0, 0][:2]
            times[name] += round(ns - factor * slowed_ns)
            texts[name] = tally.note
    whole = (+times).total() + max(0, outside - times.total())
    found = []
    for name, ns in times.most_common(MOST_LINES):
        number, transform, file = [*name.split(":", 2), "", ""][:3]
        if number.isdecimal() and ns > SMALLEST_SHARE * whole:
            inside = _inside(site, name, ns)
            found.append(
                Line(file, int(number), ns / whole, texts[name], transform or None, inside)
            )
    return found


def _inside(site: SiteSummary, line: str, line_ns: int) -> str | None:
    """The deepest function that takes most of the line, after the last one of another package.

    That one often says what the work is for: `datasets: decode_example → PIL: ImageFile.load`.
    """
    times: Counter[tuple[str, str]] = Counter()
    depths = {}
    for process, _ in site.by_process:
        for name, tally in process.tallies.beginning(site.key, UNDER):
            depth, module, function, place = [*name.split(":", 3), "", "", ""][:4]
            key = module.partition(".")[0], function.rpartition("<locals>.")[2]
            if place == line and depth.isdecimal() and key[0] not in _OURS:
                times[key] += sum(tally.numbers[:1])
                depths[key] = int(depth)
    heavy = [
        key for key, ns in times.items() if ns > MOST_OF_A_LINE * line_ns and "<" not in key[1]
    ]
    deepest: dict[str, str] = {}
    for package, function in sorted(heavy, key=depths.__getitem__, reverse=True):
        deepest.setdefault(package, function)
    return " → ".join(f"{p}: {name}" for p, name in reversed(list(deepest.items())[:2])) or None


def correction(totals: Totals) -> float:
    """What tracing really added, over the tracer's estimate.

    The traced calls should have taken as long as the others. The more the calls vary, the less
    that says, and the more the estimate is believed.
    """
    sums, count = totals.sums, totals.sums.traced_calls
    others = totals.steady_items - count
    if others <= 0 or sums.slowed_ns <= 0:
        return 1.0
    mean = max(0, totals.steady_ns - sums.gc_ns - sums.traced_ns) / others
    measured = (sums.traced_ns - count * mean) / sums.slowed_ns
    spread = (totals.quantile(0.9) - totals.quantile(0.1)) / 2.5
    skew = mean - totals.quantile(0.5)  # from rare long calls, which a sample may lack
    variance = count * spread**2 + (count * skew) ** 2 + (count * DOUBT_OF_MEAN * mean) ** 2
    weight = 1 / (1 + variance / (DOUBT_OF_ESTIMATE * sums.slowed_ns) ** 2)
    return max(0.0, weight * measured + 1 - weight)
