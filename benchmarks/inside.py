"""What recording adds to a plain Dataset, and how true the shares of its lines are."""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import json
import statistics
import tempfile
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

from harness import Results, Trial, heading, median, show, table, target, timed

import instrument
from datapipes import IterableWrapper

DATA = bytes(range(256)) * 400
PACKED = zlib.compress(DATA * 4)
TEXT = json.dumps([{"box": [n, n + 0.5], "label": str(n)} for n in range(400)])
FILE = Path(tempfile.gettempdir(), "pipespan-lines.bin")


def count_up(n: int) -> int:
    total = 0
    for number in range(n):
        total += number * number
    return total


# One line each. The truth is the time between the clock readings of `split_by_hand`.
PARTS: dict[str, Callable[[], object]] = {
    "read": lambda: [FILE.read_bytes() for _ in range(4)],
    "inflate": lambda: zlib.decompress(PACKED),
    "hash": lambda: hashlib.md5(DATA).digest(),
    "parse": lambda: json.loads(TEXT),
    "generator": lambda: sum(n * n for n in range(8000)),
    "loop": lambda: count_up(8000),
    "library": lambda: statistics.pvariance([Fraction(1, 3)] * 300 + [Fraction(2)] * 300),
    "sleep": lambda: time.sleep(0.0006),
}
MIXES = (
    ("read", "inflate", "library", "loop", "sleep"),
    ("hash", "generator", "sleep"),
    ("loop", "generator", "library"),
    ("parse", "loop"),
    ("read", "hash", "inflate", "sleep"),
    tuple(PARTS),
)


def part_of(line: int) -> str | None:
    first = count_up.__code__.co_firstlineno
    by_line = {part.__code__.co_firstlineno: name for name, part in PARTS.items()}
    return "loop" if first <= line < first + 5 else by_line.get(line)


def shares(mix: tuple[str, ...], seconds: float) -> tuple[dict[str, float], dict[str, float], int]:
    """The true shares, the reported ones, and how many calls were traced."""
    truth = dict.fromkeys(mix, 0.0)
    parts = [PARTS[name] for name in mix]

    def whole(item: int) -> None:
        for part in parts:
            part()

    def split_by_hand() -> None:
        for name in mix:
            truth[name] += timed(PARTS[name])

    until = time.monotonic() + 2 * seconds
    with instrument.profile(mode="summary") as prof:
        for _ in IterableWrapper(range(10**9)).map(whole):
            split_by_hand()
            if time.monotonic() > until:
                break
    found = dict.fromkeys(mix, 0.0)
    for line in prof.stages()[-1].lines:
        if name := part_of(line.line):
            found[name] += line.share
    traced = prof.capture().catalog.stages[-1].totals.sums.traced_calls
    return {name: ns / sum(truth.values()) for name, ns in truth.items()}, found, traced


def accuracy(seconds: float) -> None:
    FILE.write_bytes(DATA * 4)
    rows, errors = [], []
    for mix in MIXES:
        truth, found, traced = shares(mix, seconds)
        errors.append(100 * max(abs(truth[name] - found[name]) for name in mix))
        both = ", ".join(f"{name} {100 * truth[name]:.0f}/{100 * found[name]:.0f}" for name in mix)
        rows.append((both, traced, f"{errors[-1]:.1f}"))
    FILE.unlink()
    heading(f"Lines' shares after {seconds:g} s of calls, true/reported in %")
    table(["function", "calls traced", "largest error"], rows)
    target("largest error of a line's share, in points", max(errors), at_most=5)


@contextlib.contextmanager
def estimated(estimates: list[float], count: int, **options: Any) -> Iterator[None]:
    with instrument.profile(**options) as prof:
        yield
    estimates.append(prof.diagnose().overhead_ns / count)


def per_sample() -> None:
    import torch
    from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

    count = 102_400

    class Numbers(Dataset[int]):
        def __len__(self) -> int:
            return count

        def __getitem__(self, index: int) -> int:
            return index

    class Double:
        def __call__(self, value: int) -> int:
            return 2 * value

    class Transformed(Numbers):
        def __init__(self) -> None:
            self.transforms = [Double(), lambda value: value + 1]

        def __getitem__(self, index: int) -> int:
            for transform in self.transforms:
                index = transform(index)
            return index

    class Stream(IterableDataset[int]):
        def __iter__(self) -> Iterator[int]:
            yield from range(count)

    rows, added, errors = [], {}, []
    cases = {
        "an index, not collated": (Numbers(), 1024),
        "an index": (Numbers(), 256),
        "two transforms": (Transformed(), 256),
        "a stream": (Stream(), 256),
        "two tensors' rows": (TensorDataset(torch.rand(count, 20), torch.rand(count)), 256),
        "an index, batches of 8": (Numbers(), 8),
    }
    for name, (dataset, size) in cases.items():
        loader = DataLoader(dataset, size, collate_fn=len if "not collated" in name else None)
        estimates: list[float] = []

        def plain(loader: Any = loader) -> float:
            return timed(lambda: deque(loader, maxlen=0), count)

        def recorded(plain: Trial = plain, estimates: list[float] = estimates) -> float:
            with estimated(estimates, count):
                return plain()

        results = Results({"plain": plain, "recorded": recorded}, rounds=7)
        added[name] = results.ratio("recorded", "plain") - 1
        ns, estimate = added[name] * results.median("plain"), statistics.median(estimates)
        errors += [max(ns / estimate, estimate / max(1, ns))] * (added[name] > 0.2)
        figures = (results.median("plain"), ns, estimate)
        rows.append((name, *(f"{each:,.0f}" for each in figures), f"{added[name]:.2f}"))
    heading("A plain Dataset in a DataLoader with no workers, ns a sample")
    table(["sample", "plain", "added", "the report's estimate", "added / plain"], rows)
    target(
        "added to a trivial sample, over its own cost", added["an index, not collated"], at_most=1
    )
    target("the estimate's largest error, as a factor", max(errors), at_most=1.5)


def on_a_real_loader(rounds: int = 40) -> None:
    """Each round has a new profile, and so the extra samples that a short run gets."""
    import io

    import numpy as np
    from PIL import Image
    from torch.utils.data import DataLoader

    coarse = np.random.default_rng(0).integers(0, 256, (47, 63, 3), np.uint8)
    Image.fromarray(coarse).resize((500, 375)).save(jpeg := io.BytesIO(), "JPEG", quality=90)

    class Photos:
        def __getitem__(self, index: int) -> Any:
            with Image.open(io.BytesIO(jpeg.getvalue())) as image:
                pixels = np.array(image.convert("RGB").resize((224, 224)))
            return pixels.transpose(2, 0, 1) / 255

    loader = DataLoader(Photos(), 16, sampler=range(256), collate_fn=len)  # type: ignore[arg-type]

    def epoch(sample_lines: bool) -> float:
        with instrument.profile(sample_lines=sample_lines):
            return timed(lambda: deque(loader, maxlen=0))

    costs = Results({"with": lambda: epoch(True), "without": lambda: epoch(False)}, rounds).costs
    added = median([100 * (a / b - 1) for a, b in zip(*costs.values(), strict=True)])
    heading(f"Sampling lines adds {show(added)}% to decoding JPEGs")
    target("percent that sampling lines adds", added[0], at_most=1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--only", choices=["lines", "samples"], help="lines needs no torch")
    arguments = parser.parse_args()
    if arguments.only != "samples":
        accuracy(arguments.seconds)
    if arguments.only != "lines":
        per_sample()
        on_a_real_loader()
