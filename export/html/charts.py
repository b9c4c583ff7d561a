"""SVG paths, in a box of 100 by 100 that the page stretches to fit."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from export.html.graph import Layout
from instrument.base.text import duration

Bucket = tuple[int, int, int]  # from ns, up to ns, calls
NODE_WIDTH = 0.82  # of its column, as in page.css


class LogAxis:
    """Whole powers of ten, around all the histograms that share it."""

    def __init__(self, buckets: Iterable[Bucket]) -> None:
        powers = [math.log10(max(1, ns)) for low, high, _ in buckets for ns in (low, high)]
        self._low = math.floor(min(powers, default=3))
        self._high = max(self._low + 1, math.ceil(max(powers, default=6)))

    def x(self, ns: float) -> float:
        return round(100 * (math.log10(max(1, ns)) - self._low) / (self._high - self._low), 2)

    def ticks(self) -> list[tuple[float, str]]:
        powers = range(self._low, self._high + 1)
        return [(self.x(10**power), duration(10**power).replace(".0", "")) for power in powers]

    def histogram(self, buckets: Sequence[Bucket]) -> str:
        """Heights are square roots, with a floor, so that a lone slow call shows."""
        most = max((calls for _, _, calls in buckets), default=0)
        return "".join(
            _bar(self.x(low), self.x(high), max(0.08, math.sqrt(calls / most)))
            for low, high, calls in buckets
            if calls > 0
        )


def steps(points: Sequence[tuple[int, float]], count: int, top: float) -> str:
    """An area in which each value holds until the next, over `count` bins.

    >>> steps([(0, 2), (1, 4)], count=4, top=4)
    'M0 100V50H25V0H50V100Z'
    """
    ends = [index for index, _ in points[1:]] + [points[-1][0] + 1]
    outline = "".join(
        f"V{100 - 100 * value / top:.4g}H{100 * end / count:.4g}"
        for (_, value), end in zip(points, ends, strict=True)
    )
    return f"M{100 * points[0][0] / count:.4g} 100{outline}V100Z"


def edge(layout: Layout, source: str, target: str) -> str:
    """Along the source's row, with a bend in the gap before the target."""
    (from_column, from_row), (to_column, to_row) = layout.cells[source], layout.cells[target]
    half = NODE_WIDTH / 2
    left, bend, middle, right = (
        f"{100 * x / layout.columns:.5g}"
        for x in (from_column + 0.5, to_column - 0.5 + half, to_column, to_column + 0.5 - half)
    )
    y, to_y = (f"{100 * (row + 0.5) / layout.rows:.5g}" for row in (from_row, to_row))
    return f"M{left} {y}H{bend}C{middle} {y} {middle} {to_y} {right} {to_y}"


def _bar(left: float, right: float, height: float) -> str:
    return f"M{left:g} 100V{100 - 100 * height:.0f}H{right:g}V100Z"
