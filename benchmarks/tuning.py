"""`instrument.tune` beside a full grid of whole epochs, on loaders that begin with no workers."""

from __future__ import annotations

import argparse
import functools
import itertools
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from harness import Results, heading, table, target, timed
from self_sizing import mixed, python, wait
from torch.utils.data import DataLoader, Dataset

import instrument

BATCH = 4
GRID = [{"num_workers": 0}] + [
    {"num_workers": workers, "prefetch_factor": prefetch, "persistent_workers": persistent}
    for workers, prefetch, persistent in itertools.product((2, 4, 8, 16), (2, 8), (False, True))
]


class Case(NamedTuple):
    sample: Callable[[int], Any]
    samples: int
    step_s: float = 0.0


class Samples(Dataset):
    def __init__(self, case: Case) -> None:
        self.case = case

    def __len__(self) -> int:
        return self.case.samples

    def __getitem__(self, index: int) -> Any:
        return self.case.sample(index)


def ready_made(index: int) -> Any:
    return torch.zeros(100_000)


CASES = {
    "I/O": Case(wait, 400, step_s=0.01),
    "Python": Case(python, 1600),
    "I/O and native code": Case(mixed, 640, step_s=0.005),
    "in memory": Case(ready_made, 3200),
}


def step(seconds: float, batch: Any) -> None:
    if seconds:
        time.sleep(seconds)


def epoch(case: Case, options: dict[str, Any]) -> float:
    """Of workers that stay, a later one."""
    loader = DataLoader(Samples(case), BATCH, **options)
    if loader.persistent_workers:
        next(iter(loader))
    return timed(lambda: [step(case.step_s, batch) for batch in loader])


def short(options: dict[str, Any]) -> str:
    return f"{options['num_workers']} workers" + ", persistent" * bool(
        options.get("persistent_workers")
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("names", nargs="*", default=CASES)
    arguments, rows = parser.parse_args(), []
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    heading("The tuner, given a fifth of the grid's time")
    for name in arguments.names:
        case, start = CASES[name], time.monotonic()
        best = min(GRID, key=functools.partial(epoch, case))
        grid_s, start = time.monotonic() - start, time.monotonic()
        loader = DataLoader(Samples(case), BATCH)
        found = instrument.tune(loader, functools.partial(step, case.step_s), grid_s / 5)
        tuner_s = time.monotonic() - start
        settings = {"grid": best, "tuner": found.options}
        trials = {who: functools.partial(epoch, case, each) for who, each in settings.items()}
        ratio = Results(trials, arguments.rounds, warm_up=False).ratio("tuner", "grid")
        times = f"{grid_s:.0f} and {tuner_s:.1f}"
        rows.append([name, short(best), short(found.options), times, f"{ratio:.2f}"])
        target(f"an epoch over the grid's best, {name}", ratio, at_most=1.1)
    table(
        ["loader", "the grid's best", "the tuner's", "their seconds", "epoch, over the best"], rows
    )
