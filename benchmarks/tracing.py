"""What a full trace costs the image loader of examples/, with no training step to hide behind."""

from __future__ import annotations

import contextlib
import functools
import gc
import math
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from harness import heading, table, target
from turns import in_turns

import instrument

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import image_loader

ROUNDS, EPOCHS, IMAGES = 12, 4, 1024
LOADERS: dict[str, dict[str, Any]] = {
    "two new workers each epoch": {"num_workers": 2},
    "two persistent workers": {"num_workers": 2, "persistent_workers": True},
    "no workers": {},
}


@contextlib.contextmanager
def program(folder: Path, options: dict[str, Any], traced: bool) -> Iterator[Callable[[], None]]:
    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(image_loader.build(folder), None, **options)

    def run(epochs: int) -> None:
        for _ in range(epochs):
            for _ in loader:
                pass

    with instrument.profile(traced) as prof:
        run(1)
        yield functools.partial(run, EPOCHS)
    decoded = sum(event.name == "Mapper(decode)" for event in prof.function_events)
    assert decoded >= (EPOCHS + 1) * IMAGES if traced else not decoded


def lost(rounds: list[dict[str, float]], name: str) -> tuple[float, float]:
    """The mean loss of throughput against "plain", and twice its standard error, in percent."""
    losses = [100 * (1 - each["plain"] / each[name]) for each in rounds]
    return statistics.mean(losses), 2 * statistics.stdev(losses) / math.sqrt(len(losses))


def main(folder: Path) -> None:
    rows, losses = [], {}
    for label, options in LOADERS.items():
        programs = {
            name: functools.partial(program, folder, options, name == "traced")
            for name in ("plain", "traced", "plain again")
        }
        rounds = [in_turns(programs) for _ in range(ROUNDS)]
        epoch_ms = 1000 * statistics.median(each["plain"] for each in rounds) / EPOCHS
        cells = ["{:.2f} ± {:.2f}".format(*lost(rounds, n)) for n in ("traced", "plain again")]
        rows.append([label, f"{epoch_ms:.0f}", *cells])
        losses[label] = lost(rounds, "traced")[0]
    heading(f"Throughput that the image loader loses, in epochs of {IMAGES:,} images")
    table(["", "ms an epoch", "traced, %", "plain again, %"], rows)
    for label, loss in losses.items():
        target(f"% lost to tracing, {label}", loss, at_most=1)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        image_loader.write_shards(Path(scratch), samples=IMAGES // 4)
        gc.collect()  # one that is due would run in every worker of every contender
        main(Path(scratch))
