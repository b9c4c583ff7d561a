"""What a full trace costs the image loader of examples/, with no training step to hide behind."""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import itertools
import random
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from harness import Estimate, Results, heading, mean, median, show, table, target, timed
from more_itertools import consume
from torch.utils.data import DataLoader
from turns import Program, in_turns

import instrument
from _native.system import changes

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import image_loader

ROLES = ("plain", "traced", "plain again")


def lost(rounds: Sequence[dict[str, float]], role: str) -> list[float]:
    """Against the mean of the untraced roles, but for itself."""
    others = [other for other in ROLES if other not in (role, "traced")]
    return [100 * (1 - statistics.mean(map(each.get, others)) / each[role]) for each in rounds]


def decoded(prof: instrument.Profile) -> int:
    return sum(stage.items for stage in prof.stages() if stage.name.startswith("Mapper(decode)"))


def at_random_depths(batches: Iterable[Any]) -> Iterator[Any]:
    """Pillow is up to 5% slower at a few depths of the C stack, and tracing changes the depth."""
    iterator, chance = iter(batches), random.Random()

    def descend(levels: int) -> Any:
        return next(map(descend, [levels - 1]) if levels else iterator)

    while True:
        yield descend(chance.randrange(64))


def endless(folder: Path, batch_size: int) -> Any:
    torch.manual_seed(0)
    return image_loader.build(folder, batch_size).cycle().apply(at_random_depths)


def load_with_workers(folder: Path, steps: int = 128) -> Program:
    batches = iter(DataLoader(endless(folder, 32), None, num_workers=2))

    @contextlib.contextmanager
    def program(role: str) -> Iterator[Callable[[], None]]:
        with instrument.profile(role == "traced") as prof:
            consume(batches, 10)  # the workers open their journals, as in a real run they do once
            yield functools.partial(consume, batches, steps)
        assert decoded(prof) >= 32 * steps if role == "traced" else not decoded(prof)

    return program


def with_workers(folder: Path, count: int) -> list[Estimate]:
    rounds = list(in_turns(functools.partial(load_with_workers, folder), ROLES, count))
    return [mean(lost(rounds, role)) for role in ROLES[1:]]


def in_one_process(folder: Path, count: int = 2500) -> list[Estimate]:
    """Three copies of the pipeline take the same few images in turn, and the roles go round."""
    copies = [iter(endless(folder, 4)) for _ in ROLES]
    for batches in copies:
        torch.manual_seed(0)
        next(batches)

    def cost(role: str, batches: Iterator[Any]) -> float:
        # The flag that disable() sets, without closing the journal, which a real run opens once.
        changes.idle_at(0 if role == "traced" else changes.count())
        next(batches)
        return timed(lambda: next(batches))

    rounds = []
    with instrument.profile() as prof:
        for order in itertools.islice(itertools.cycle(itertools.permutations(ROLES)), count):
            random.shuffle(copies)
            rounds.append({role: cost(role, it) for role, it in zip(order, copies, strict=True)})
    assert decoded(prof) == 8 * count
    return [median(lost(rounds, role)) for role in ROLES[1:]]


def new_workers(folder: Path) -> Estimate:
    """Milliseconds that a trace adds to an epoch of next to nothing."""
    image_loader.write_shards(folder, shards=2, samples=1, side=32)
    loader = DataLoader(image_loader.build(folder), None, num_workers=2)
    prof = instrument.profile()

    def epoch(traced: bool) -> float:
        with prof if traced else contextlib.nullcontext():
            consume(loader)
            return timed(lambda: consume(loader)) / 1e6

    costs = Results({"plain": lambda: epoch(False), "traced": lambda: epoch(True)}, 100).costs
    return median([a - b for a, b in zip(costs["traced"], costs["plain"], strict=True)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12, help="with workers, 25 s each")
    count = parser.parse_args().rounds
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        shards = Path(scratch, "shards")
        image_loader.write_shards(shards)
        gc.collect()  # one that is due would run in every worker
        losses = {"two workers": with_workers(shards, count), "one process": in_one_process(shards)}
        start = new_workers(Path(scratch, "few"))
    heading("Throughput that the image loader loses, in percent")
    table(["", *ROLES[1:]], [(name, *map(show, each)) for name, each in losses.items()])
    for name, (traced, _) in losses.items():
        target(f"% lost to tracing, {name}", traced[0], at_most=1)
    print(f"Workers that start anew add {show(start)} ms to each epoch.")
