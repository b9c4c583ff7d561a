"""What finding a loop and tracing its lines adds to a step, in CPU time of the loop's thread.

The step mostly sleeps, as it would wait for a GPU, so that the clock resolves a few microseconds.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch
from harness import Results, heading, table, target

import instrument

STEPS, ROUNDS = 400, 5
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
    time.sleep(step_s)


def cost(source: str, step_s: float, recording: bool) -> float:
    """Nanoseconds a step, without the first fifth, in which the loop is found and traced most."""
    steps, items = STEPS, batches()
    with instrument.profile() if recording else contextlib.nullcontext():
        for step in range(steps):
            if step == steps // 5:
                start = time.thread_time_ns()
            x = get_batch() if source == "a function" else next(items)
            train(x, step_s)
        return (time.thread_time_ns() - start) / (steps - steps // 5)


def main() -> None:
    torch.set_num_threads(1)
    heading("Added to a step by watching the loop")
    rows, shares = [], []
    for source, step_s in ("a function", 0.01), ("a generator", 0.01), ("a function", 0.04):
        trials = {str(on): lambda on=on: cost(source, step_s, on) for on in (False, True)}  # noqa: B023
        results = Results(trials, ROUNDS, warm_up=False)
        added = results.median("True") - results.median("False")
        shares.append(100 * added / (1e9 * step_s + results.median("False")))
        rows.append([source, f"{step_s * 1e3:.0f}", f"{added / 1e3:.0f}", f"{shares[-1]:.2f}%"])
    table(["data from", "ms a step", "µs added", "share"], rows)
    target("the largest share, in percent", max(shares), at_most=0.5)


if __name__ == "__main__":
    main()
