"""Stages that size themselves, beside the best fixed size of a grid. Whole first passes are timed,
so the search for the size counts.
"""

from __future__ import annotations

import argparse
import functools
import hashlib
import random
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from harness import Results, heading, table, target, timed

from datapipes import IterableWrapper

THREADS, PROCESSES, BUFFERS = (1, 2, 4, 8, 16, 32, 64, 128), (1, 2, 3, 4, 8), (1, 4, 16, 64, 256)
DATA = random.Random(0).randbytes(1 << 20)
TEXT = DATA[: 1 << 15].hex().encode()


def wait(item: int) -> int:
    time.sleep(0.02)
    return item


def wait_unevenly(item: int) -> int:
    time.sleep(min(0.1, random.Random(item).lognormvariate(-5, 1)))
    return item


def native(item: int) -> int:
    return len(zlib.compress(TEXT))


def digest(item: int) -> bytes:
    return hashlib.sha512(DATA).digest()


def python(item: int) -> int:
    return sum(n * n for n in range(30_000))


def mixed(item: int) -> int:
    time.sleep(0.01)
    return native(item)


def wait_and_python(item: int) -> int:
    time.sleep(0.01)
    return python(item)


def either(first: Callable[[int], int], then: Callable[[int], int], at: int, item: int) -> int:
    return (first if item < at else then)(item)


def bursts(item: int) -> int:
    time.sleep(0.06 * (item % 40 == 39))
    return item


@dataclass
class Case:
    items: int
    build: Callable[[Any, Any], Any]  # from the source and a size
    grid: tuple[Any, ...] = THREADS
    step_s: float = 0.0

    def trial(self, size: Any) -> float:
        def run() -> None:
            for _ in self.build(IterableWrapper(range(self.items)), size):
                if self.step_s:
                    time.sleep(self.step_s)

        return timed(run)


def pool(work: Callable[[Any], Any], kind: str = "thread") -> Callable[[Any, Any], Any]:
    return lambda source, size: source.parallel_map(work, size, kind)


def two_pools(source: Any, size: Any) -> Any:
    first, second = (size, size) if size == "auto" else size
    return source.parallel_map(wait, first).parallel_map(native, second)


def changing(first: Callable[[int], int], then: Callable[[int], int], at: int) -> Any:
    return pool(functools.partial(either, first, then, at))


WIDE = THREADS[3:]  # where fewer would take minutes
CASES = {
    "I/O": Case(4000, pool(wait), WIDE, step_s=0.001),
    "I/O, uneven": Case(4000, pool(wait_unevenly), WIDE, step_s=0.001),
    "native code": Case(3000, pool(native), THREADS[:5]),
    "native code, processes": Case(3000, pool(digest, "process"), PROCESSES),
    "pure Python": Case(2000, pool(python), THREADS[:4]),
    "pure Python, processes": Case(3000, pool(python, "process"), PROCESSES),
    "I/O and native code": Case(3000, pool(mixed), THREADS[2:7]),
    "I/O and Python": Case(2000, pool(wait_and_python), THREADS[2:7]),
    "two pools": Case(3000, two_pools, tuple((a, b) for a in (16, 32, 64) for b in (2, 4))),
    "bursts": Case(2000, lambda source, size: source.map(bursts).prefetch(size), BUFFERS, 0.002),
    "native code, then I/O": Case(4000, changing(native, wait, 1500), WIDE, step_s=0.001),
    "I/O, then Python": Case(3000, changing(wait, python, 1500), WIDE, step_s=0.001),
}


def compare(case: Case, rounds: int) -> tuple[Any, Results]:
    """The best is timed again beside "auto", as the best of a grid is partly luck."""
    best = min(case.grid, key=case.trial)
    trials = {
        name: functools.partial(case.trial, size)
        for name, size in (("fixed", best), ("auto", "auto"))
    }
    return best, Results(trials, rounds, warm_up=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("names", nargs="*", default=CASES)
    options, rows = parser.parse_args(), []
    heading("Self-sizing stages")
    for name in options.names:
        best, results = compare(CASES[name], options.rounds)
        ratio = results.ratio("auto", "fixed")
        rows.append([name, best, f"{results.median('fixed') / 1e9:.1f}", f"{ratio:.2f}"])
        target(f"time over the best fixed size's ({best}), {name}", ratio, at_most=1.1)
    table(["pipeline", "best fixed size", "its seconds", '"auto" over it'], rows)
