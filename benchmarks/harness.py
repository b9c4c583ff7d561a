"""Interleaved timing. A machine's speed drifts, so only ratios within one run mean anything."""

from __future__ import annotations

import gc
import math
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

# Does the work once and returns its cost, in any unit.
Trial = Callable[[], float]
Estimate = tuple[float, float]  # and the half width of its 95% interval


def mean(values: Sequence[float]) -> Estimate:
    return statistics.mean(values), 2 * statistics.stdev(values) / math.sqrt(len(values))


def median(values: Sequence[float]) -> Estimate:
    ranked, middle, reach = sorted(values), len(values) // 2, math.isqrt(len(values))
    return ranked[middle], (ranked[middle + reach] - ranked[middle - reach]) / 2


def show(estimate: Estimate) -> str:
    return "{:.2f} ± {:.2f}".format(*estimate)


def timed(work: Callable[[], object], count: int = 1) -> float:
    """Nanoseconds for each of the `count` things that `work` does."""
    start = time.perf_counter_ns()
    work()
    return (time.perf_counter_ns() - start) / count


class Results:
    """Each trial's cost in each round. All trials run once in a round, in alternating order."""

    def __init__(self, trials: Mapping[str, Trial], rounds: int, warm_up: bool = True) -> None:
        self.costs: dict[str, list[float]] = {name: [] for name in trials}
        for number in range(-warm_up, rounds):
            for name in list(trials)[:: 1 if number % 2 else -1]:
                gc.collect()
                cost = trials[name]()
                if number >= 0:
                    self.costs[name].append(cost)

    def median(self, name: str) -> float:
        return statistics.median(self.costs[name])

    def ratio(self, name: str, base: str) -> float:
        """The median of the rounds' ratios."""
        pairs = zip(self.costs[name], self.costs[base], strict=True)
        return statistics.median(cost / base_cost for cost, base_cost in pairs)


def heading(title: str) -> None:
    machine = f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"
    print(f"\n## {title} ({machine})\n", flush=True)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """In Markdown, as the docs have it."""
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def target(claim: str, value: float, *, at_most: float | None = None, at_least: float = 0) -> None:
    met = value >= at_least if at_most is None else value <= at_most
    bound = f"at least {at_least:g}" if at_most is None else f"at most {at_most:g}"
    print(f"{'met   ' if met else 'MISSED'} {claim}: {value:,.2f} ({bound})", flush=True)
