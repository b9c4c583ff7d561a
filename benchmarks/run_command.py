"""What `pipespan run` adds to an epoch of a JPEG loader that was not written for it."""

from __future__ import annotations

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import Results, Trial, heading, mean, show, table, target
from PIL import Image

import pipespan_command
from instrument.base.text import duration, size

# It runs an epoch for each line that it is sent, so that the tools' epochs can be interleaved.
PROGRAM = """
import contextlib, sys, time
from pathlib import Path

import numpy as np
import torch
from PIL import Image


class Photos(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.paths = sorted(Path(folder).iterdir())

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with Image.open(self.paths[index]) as image:
            pixels = np.array(image.convert("RGB").resize((224, 224)))
        return torch.from_numpy(pixels).permute(2, 0, 1), index


if __name__ == "__main__":
    loader = torch.utils.data.DataLoader(Photos(sys.argv[1]), batch_size=32, num_workers=2)
    with torch.profiler.profile() if sys.argv[2:] else contextlib.nullcontext() as profiler:
        print("ready", flush=True)
        for _ in sys.stdin:
            start = time.perf_counter_ns()
            for images, labels in loader:
                images[:, :, ::16, ::16].float().mean()
            print(time.perf_counter_ns() - start, flush=True)
    if profiler:
        profiler.export_chrome_trace(sys.argv[2])
"""


def make_photos(folder: Path, count: int) -> None:
    folder.mkdir()
    random = np.random.default_rng(0)
    for number in range(count):
        coarse = Image.fromarray(random.integers(0, 256, (47, 63, 3), np.uint8))
        coarse.resize((500, 375)).save(folder / f"{number:05}.jpg", quality=90)


def start(arguments: list[str], folder: Path) -> subprocess.Popen[str]:
    folder.mkdir()
    with open(folder.with_name(f"{folder.name}.log"), "w") as log:
        pipe = subprocess.PIPE
        command = [sys.executable, *arguments]
        return subprocess.Popen(command, cwd=folder, stdin=pipe, stdout=pipe, stderr=log, text=True)


def epoch_of(process: subprocess.Popen[str]) -> Trial:
    def trial() -> float:
        print(file=process.stdin, flush=True)
        for line in process.stdout:
            if line.strip().isdigit():  # viztracer prints too
                return int(line)
        raise RuntimeError(f"{process.args} has failed")

    return trial


class Outcome(NamedTuple):
    added_percent: float
    epoch_ns: float
    output_bytes: int
    exit_ns: int


def match(root: Path, tools: dict[str, list[str]], rounds: int) -> dict[str, Outcome]:
    """A new process for each tool, and their epochs in turn."""
    processes = {name: start(arguments, root / name) for name, arguments in tools.items()}
    for process in processes.values():
        process.stdout.readline()
    results = Results({name: epoch_of(each) for name, each in processes.items()}, rounds)
    outcomes = {}
    for name, process in processes.items():
        began = time.perf_counter_ns()
        process.communicate()
        ending = time.perf_counter_ns() - began
        if process.returncode:
            raise RuntimeError(f"{name} has failed:\n{(root / f'{name}.log').read_text()}")
        outputs = [path for path in (root / name).iterdir() if path.is_file()]
        output = sum(path.stat().st_size for path in outputs) // (rounds + 1)
        shutil.rmtree(root / name)
        added = 100 * (results.ratio(name, "plain") - 1)
        outcomes[name] = Outcome(added, results.median(name), output, ending)
    return outcomes


def measure(root: Path, images: int, rounds: int, matches: int) -> None:
    make_photos(root / "photos", images)
    (root / "train.py").write_text(PROGRAM)
    program = [str(root / "train.py"), str(root / "photos")]
    viztracer = ["-m", "viztracer", "--quiet", "-o", "trace.json"]
    ours = {"plain, again": program, "pipespan run": [pipespan_command.__file__, "run", *program]}
    peers = {"torch.profiler": [*program, "trace.json"], "viztracer": [*viztracer, *program]}
    outcomes: dict[str, list[Outcome]] = defaultdict(list)
    # Two processes of one program differ by a few percent for life, so there are several matches.
    # viztracer takes seconds to save each worker's trace, so the peers get one round.
    for tools, count in [(ours, rounds)] * matches + [(peers, 1)]:
        for name, outcome in match(root, {"plain": program, **tools}, count).items():
            outcomes[name].append(outcome)
    rows, added = [], {}
    for name, each in outcomes.items():
        added[name], *others = zip(*each, strict=True)
        epoch, output, ending = map(statistics.median_low, others)
        percent = show(mean(added[name])) if name in ours else f"{added[name][0]:.0f}"
        rows.append([name, duration(epoch), percent, size(output), duration(ending)])

    heading(f"An epoch of {images:,} JPEGs, a plain Dataset, two workers")
    table(["tool", "epoch", "added, %", "output an epoch", "time to exit"], rows)
    print("'plain, again' shows the noise. torch.profiler does not see the workers.\n")
    target("percent that `pipespan run` adds", mean(added["pipespan run"])[0], at_most=2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--matches", type=int, default=4)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), options.images, options.rounds, options.matches)
