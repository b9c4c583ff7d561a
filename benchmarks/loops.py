"""What finding a loop and tracing its lines adds to a step, in CPU time of the loop's thread.

The step mostly sleeps, as it would wait for a GPU, so that the clock resolves a few microseconds.
A plain copy of the loop runs at the same time in another process, as the machine's speed drifts.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import random
import time
from collections.abc import Iterator
from typing import Any

import torch
from harness import heading, table, target

import instrument

PERIODS_S = 2, 28, 60  # the loop is found in the first, and a young profile looks at it more often
MODEL = torch.nn.Linear(8, 1)
OPTIMIZER = torch.optim.SGD(MODEL.parameters(), 0)
BATCH = torch.ones(4, 8)


def get_batch() -> Any:
    return BATCH.clone()


def batches() -> Iterator[Any]:
    while True:
        yield BATCH.clone()


def train(x: Any, step_s: float) -> None:
    loss = MODEL(x).sum()
    OPTIMIZER.zero_grad()
    loss.backward()
    OPTIMIZER.step()
    # In lockstep, one copy would always find the caches as the other has warmed them.
    time.sleep(step_s * random.uniform(0.5, 1.5))


def costs(source: str, step_s: float, recording: bool) -> list[float]:
    """Nanoseconds a step in each of `PERIODS_S`."""
    found, items = [], batches()
    with instrument.profile() if recording else contextlib.nullcontext():
        for seconds in PERIODS_S:
            steps, start = round(seconds / step_s), time.thread_time_ns()
            for _ in range(steps):
                x = get_batch() if source == "a function" else next(items)
                train(x, step_s)
            found.append((time.thread_time_ns() - start) / steps)
    return found


def main() -> None:
    torch.set_num_threads(1)
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # cores differ in speed
    train(BATCH, 0)
    heading("Added to a step by watching the loop")
    cases = [("a function", 0.01), ("a generator", 0.01), ("a function", 0.1)]
    with multiprocessing.get_context("fork").Pool(2 * len(cases)) as pool:
        found = pool.starmap(costs, [(*each, on) for each in cases for on in (False, True)], 1)
    rows, shares = [], []
    for (source, step_s), plain, recorded in zip(cases, found[::2], found[1::2], strict=True):
        added = [100 * (b - a) / (1e9 * step_s + a) for a, b in zip(plain, recorded, strict=True)]
        shares.append(added[-1])
        rows.append([source, f"{step_s * 1e3:.0f}", *(f"{each:.2f}" for each in added[1:])])
    table(["data from", "ms a step", "% in seconds 2 to 30", "% in the next minute"], rows)
    target("the largest share after the start, in percent", max(shares), at_most=0.5)


if __name__ == "__main__":
    main()
