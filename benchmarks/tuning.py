"""The gain that `pipespan tune` reports, beside that of whole runs with its settings.

Each program begins with no workers. A whole run is timed from its first epoch to its last, with no
profiler, and in turn with the settings as they were.
"""

from __future__ import annotations

import argparse
import functools
import json
import subprocess
import sys
import time
import warnings
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from harness import Results, heading, table, target, timed
from torch.utils.data import DataLoader, Dataset

import pipespan_command

BATCH, WIDTH = 8, 256
PACKED = zlib.compress(bytes(number * number % 251 for number in range(600_000)))


def fetch() -> None:
    time.sleep(0.002)


def decode() -> None:
    zlib.decompress(PACKED)


class Program(NamedTuple):
    load: Callable[[], None]  # one sample
    batches: int
    epochs: int
    device_s: float = 0.0  # that each step waits, as for a GPU
    accumulation: int = 1
    validation_batches: int = 0


PROGRAMS = {
    "I/O": Program(fetch, 100, 2, device_s=0.006),
    "decoding": Program(decode, 100, 2),
    "accumulation": Program(fetch, 64, 2, device_s=0.02, accumulation=16),
    "short epochs, with validation": Program(fetch, 8, 20, device_s=0.006, validation_batches=2),
}


class Samples(Dataset):
    def __init__(self, load: Callable[[], None], batches: int) -> None:
        self.load, self.size = load, batches * BATCH

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> torch.Tensor:
        self.load()
        return torch.full((32, WIDTH), index / self.size)


def train(program: Program, options: dict[str, Any], epochs: int) -> None:
    loader = DataLoader(Samples(program.load, program.batches), BATCH, shuffle=True, **options)
    validation = DataLoader(Samples(program.load, program.validation_batches), BATCH)
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(3)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for _ in range(epochs):
        batches = iter(loader)
        for _ in range(program.batches // program.accumulation):
            for batch in [next(batches) for _ in range(program.accumulation)]:
                model(batch).square().mean().backward()
                time.sleep(program.device_s)
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            for batch in validation:
                model(batch)


def tuned(name: str, seconds: float) -> dict[str, Any]:
    command = [sys.executable, pipespan_command.__file__, "tune", "--json", f"--seconds={seconds}"]
    done = subprocess.run([*command, __file__, "--train", name], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def whole_run(program: Program, options: dict[str, Any]) -> float:
    return timed(lambda: train(program, options, program.epochs)) / 1e9


def compare(name: str, seconds: float, rounds: int) -> list[str]:
    found = tuned(name, seconds)
    options = {key: value for key, value in found["options"].items() if key != "worker_init_fn"}
    sides = {"as it is": {}, "tuned": options}
    runs = {side: functools.partial(whole_run, PROGRAMS[name], o) for side, o in sides.items()}
    results = Results(runs, rounds, warm_up=False)
    for side, costs in results.costs.items():
        print(f"{name}, {side}: {', '.join(f'{cost:.2f}' for cost in costs)} s")
    whole = results.ratio("as it is", "tuned")
    target(f"% off a whole run, {name}", 100 * abs(found["speedup"] / whole - 1), at_most=10)
    setting = ", ".join(f"{key}={value}" for key, value in found["options"].items() if value)
    ceiling = f"{found['ceiling']:.2f}" if found["ceiling"] else "not timed"
    gain = f"{found['speedup']:.2f} ± {found['noise']:.2f}"
    return [name, setting or "as it is", gain, f"{whole:.2f}", ceiling]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=15, help="for tuning each program")
    parser.add_argument("--train", choices=PROGRAMS, help="only train, until this is stopped")
    parser.add_argument("names", nargs="*", default=PROGRAMS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if arguments.train:
        train(PROGRAMS[arguments.train], {}, sys.maxsize)
    heading("`pipespan tune` and whole runs")
    train(Program(fetch, 2, 1), {}, 1)  # the first optimizer imports much of torch
    rows = [compare(name, arguments.seconds, arguments.rounds) for name in arguments.names]
    table(["program", "settings", "tune's gain", "a whole run's", "ceiling"], rows)
