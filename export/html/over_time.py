"""A loop's wait as time went on, by cause, and its ranks side by side."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from export.html.colours import colour_of
from instrument.base.text import duration
from instrument.diagnosis import windows
from instrument.diagnosis.causes import by_name
from instrument.diagnosis.results import Loop, Window

MOST_CAUSES = 5
SMALLEST_LAYER = 0.01  # of the wait
MOST_EPOCH_MARKS, MOST_LABELS = 130, 8
MOST_RANKS = 256


class Layer(NamedTuple):
    name: str  # of a cause
    path: str
    colour: str
    is_striped: bool  # as a layer below it has the same colour


@dataclass
class Chart:
    """Places are percentages of the chart's width."""

    layers: list[Layer]  # from the bottom up
    columns: list[tuple[float, float, str]]  # each window's left, width and description
    epochs: list[tuple[float, str]]
    ticks: list[tuple[float, str, str]]  # with the step and the time
    onset: tuple[float, int] | None
    blames: bool


class _Axis:
    def __init__(self, start_ns: int, end_ns: int) -> None:
        self.start, self.length = start_ns, max(1, end_ns - start_ns)

    def __call__(self, ns: int) -> float:
        return round(100 * min(1, max(0, (ns - self.start) / self.length)), 2)


def chart_of(loop: Loop) -> Chart | None:
    """Where no window was starved, the wait has one colour and no cause."""
    by_the_clock = loop.history() if loop.enough_data else []
    if not by_the_clock:
        return None
    history = _closed_up(by_the_clock)
    x = _Axis(history[0].start_ns, history[-1].end_ns)
    slowdown = next((each.step for each in loop.findings if each.kind == "slowdown"), None)
    over_time = any(each.kind in ("slowdown", "slow_first_pass") for each in loop.findings)
    blames = bool(loop.starved) or over_time
    shares = [_shares(window, blames) for window in history]
    overall: Counter[str] = Counter()
    for window, share in zip(history, shares, strict=True):
        overall.update(
            {name: part * (window.end_ns - window.start_ns) for name, part in share.items()}
        )
    # The verdict's causes lead, in its order, and one that never shows gets no legend.
    seen = [name for name, ns in overall.most_common() if ns > SMALLEST_LAYER * overall.total()]
    told = [name for name in by_name(loop.causes) if name in seen]
    names = list(dict.fromkeys(told + seen))[:MOST_CAUSES]
    groups = [[name] for name in names] + [list(overall.keys() - names)] * (
        len(overall) > len(names)
    )
    layers: list[Layer] = []
    below = [0.0] * len(history)
    for name, group in zip([*names, "other"], groups, strict=False):
        above = [
            low + sum(s.get(n, 0) for n in group) for low, s in zip(below, shares, strict=True)
        ]
        bars = zip(history, below, above, strict=True)
        path = "".join(_bar(x(w.start_ns), x(w.end_ns), *ends) for w, *ends in bars)
        colour = colour_of(name if blames else "other")
        layers.append(Layer(name, path, colour, any(each.colour == colour for each in layers)))
        below = above
    columns = [
        (x(w.start_ns), round(x(w.end_ns) - x(w.start_ns), 2), _described(w, share, blames))
        for w, share in zip(history, shares, strict=True)
    ]
    onset = None if slowdown is None else (_place_of(slowdown, history, x), slowdown)
    return Chart(
        layers, columns, _epochs(history, x), _ticks(history, by_the_clock, x), onset, blames
    )


def _closed_up(history: list[Window]) -> list[Window]:
    """Without the time in which the loop did not run, which would swell each pass's last window."""
    ends = list(accumulate(max(1, window.loop_ns) for window in history))
    spans = zip(history, [0, *ends], ends, strict=False)
    return [replace(window, start_ns=start, end_ns=end) for window, start, end in spans]


def _shares(window: Window, blames: bool) -> dict[str, float]:
    if not blames or not window.causes:
        return {"unexplained" if blames else "waiting": window.wait_fraction}
    return {name: share * window.wait_fraction for name, share in by_name(window.causes).items()}


def _bar(left: float, right: float, low: float, high: float) -> str:
    if high - low < 0.001:
        return ""
    return (
        f"M{left:g} {100 - 100 * low:.1f}V{100 - 100 * high:.1f}H{right:g}V{100 - 100 * low:.1f}Z"
    )


def _described(window: Window, shares: dict[str, float], blames: bool) -> str:
    last = window.first_step + window.steps - 1
    text = f"Steps {window.first_step:,} to {last:,}, epoch {window.epoch}: "
    text += f"waited {window.wait_fraction:.0%}"
    largest = max(shares, key=shares.__getitem__)
    return f"{text}, mostly for {largest}" if blames and window.bottleneck else text


def _place_of(step: int, history: list[Window], x: _Axis) -> float:
    window = next((w for w in history if step < w.first_step + w.steps), history[-1])
    part = min(1, max(0, step - window.first_step) / max(1, window.steps))
    return x(window.start_ns + round(part * (window.end_ns - window.start_ns)))


def _epochs(history: list[Window], x: _Axis) -> list[tuple[float, str]]:
    starts = {window.epoch: x(window.start_ns) for window in reversed(history)}
    marks, free = [], 0.0
    for epoch, left in sorted(starts.items())[:MOST_EPOCH_MARKS] if len(starts) > 1 else ():
        is_labelled = free <= left < 92
        free = left + 100 / MOST_LABELS if is_labelled else free
        marks.append((left, f"epoch {epoch}" * is_labelled))
    return marks


def _ticks(
    history: list[Window], by_the_clock: list[Window], x: _Axis
) -> list[tuple[float, str, str]]:
    ticks, free = [], 0.0
    for window, real in zip(history, by_the_clock, strict=True):
        if free <= (left := x(window.start_ns)) < 90:
            since = real.start_ns - by_the_clock[0].start_ns
            ticks.append((left, f"step {window.first_step:,}", duration(since) if since else "0"))
            free = left + 100 / (MOST_LABELS - 2)
    return ticks


def ranks_of(loop: Loop) -> list[tuple[int, Loop, str]]:
    """Each rank with the path of its wait over time. Of too many, those that waited most."""
    if len(loop.ranks) < 2:
        return []
    worst = sorted(loop.ranks.items(), key=lambda each: -(each[1].wait_fraction or 0))[:MOST_RANKS]
    cuts = {
        rank: windows.windows(judged.scope, judged.root, windows.fewest_steps(1))
        for rank, each in worst
        if (judged := each.judged) is not None
    }
    times = [time for some in cuts.values() for cut in some for time in cut[:2]]
    x, found = _Axis(min(times, default=0), max(times, default=0)), []
    for rank, each in sorted(worst, key=lambda each: each[0]):
        path = ""
        if (judged := each.judged) is None:
            continue
        for cut in cuts[rank]:
            share = windows.stretch(judged.root, *cut[:2], judged.gpu_idle).wait_fraction
            path += f"V{100 - 100 * share:.0f}H{x(cut.end_ns):.1f}"
        found.append((rank, each, path and f"M{x(cuts[rank][0].start_ns):.1f} 100{path}V100Z"))
    return found
