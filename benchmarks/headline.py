"""Six jobs with a step. Our loader runs untuned and recording, and each peer at the best of a grid.

Each trial is a new process, timed from after its imports to its last batch.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import psutil
import torch
from harness import Results, heading, table, target, timed
from jobs import datasets
from jobs.contenders import BLOCKING, COMPUTING, CONTENDERS, Setting


def run(name: str, who: str, setting: Setting, folder: str, port: int) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # as in a worker, so that threads are compared fairly
    build, job = CONTENDERS[who](), datasets.job_named(name, Path(folder), port)
    start, items, first = time.perf_counter(), 0, 0.0
    epoch = build(job, *setting)
    for _ in range(job.epochs):
        for batch in epoch():
            first = first or time.perf_counter() - start
            job.step(batch)
            items, last = items + len(batch), time.perf_counter()
    assert items == len(job) * job.epochs
    print(json.dumps({"rate": items / (last - start), "first": first}), flush=True)


def memory_of(process: psutil.Process) -> int:
    """With its children. A shared page counts once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            total += each.memory_full_info().pss
    return total


def trial(*arguments: Any) -> dict[str, float]:
    command = [sys.executable, __file__, "--run", json.dumps(arguments)]
    with psutil.Popen(command, stdout=subprocess.PIPE) as process:
        peak = 0
        while process.poll() is None:
            peak = max(peak, memory_of(process))
            time.sleep(0.25)
        return json.load(process.stdout) | {"memory": peak}


def compare(name: str, peers: list[str], folder: str, port: int, rounds: int) -> dict[str, float]:
    """Returns each peer's time over ours."""
    settings: dict[str, Setting] = {"pipespan": (0, 0)}
    for who in peers:
        grid = (BLOCKING if name == "slow storage" else COMPUTING)[who]
        settings[who] = max(grid, key=lambda each: trial(name, who, each, folder, port)["rate"])
    found: dict[str, list[dict[str, float]]] = defaultdict(list)

    def cost(who: str) -> float:
        found[who].append(trial(name, who, settings[who], folder, port))
        return 1 / found[who][-1]["rate"]

    results = Results({who: functools.partial(cost, who) for who in settings}, rounds, False)
    rows = []
    for who, trials in found.items():
        rate, first, memory = (
            statistics.median(each[key] for each in trials) for key in ("rate", "first", "memory")
        )
        setting = "auto" if who == "pipespan" else "{} × {}".format(*settings[who])
        ratio = f"{results.ratio(who, 'pipespan'):.2f}"
        rows.append(
            [who, setting, f"{rate:,.0f}", ratio, f"{1000 * first:.0f}", f"{memory / 1e6:.0f}"]
        )
    heading(name)
    header = ["processes × threads", "samples a second", "its time over ours"]
    table(["", *header, "first batch, ms", "peak MB"], rows)
    return {who: results.ratio(who, "pipespan") for who in peers}


def taking(rounds: int) -> None:
    """The loop's time in `next()`, after a step that has let the workers get ahead."""
    from datapipes import DataLoader

    def cost(kind: Any) -> float:
        batches, times = iter(kind(torch.rand(8000, 16), 32, num_workers=2)), []
        for _ in range(200):
            time.sleep(0.003)
            times.append(timed(batches.__next__))
        return statistics.median(times) / 1000

    kinds = {"pipespan": DataLoader, "DataLoader": torch.utils.data.DataLoader}
    results = Results({who: functools.partial(cost, kind) for who, kind in kinds.items()}, rounds)
    heading("Taking a small batch that is ready")
    table(["", "µs"], [[who, f"{results.median(who):.0f}"] for who in kinds])
    target("our time over torch's", results.ratio("pipespan", "DataLoader"), at_most=0.2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peer", action="append", choices=list(COMPUTING), help="by default, all")
    parser.add_argument("--run", type=json.loads, help=argparse.SUPPRESS)
    parser.add_argument("names", nargs="*", default=datasets.NAMES)
    options = parser.parse_args()
    if options.run:
        return run(*options.run)
    peers = list(dict.fromkeys(["DataLoader", *(options.peer or COMPUTING)]))
    command = [sys.executable, "-c", "from jobs.work import serve; serve()"]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parent) as server,
    ):
        try:
            port = int(server.stdout.readline())
            datasets.write(Path(folder))
            ratios = [compare(name, peers, folder, port, options.rounds) for name in options.names]
        finally:
            server.kill()
    torchs, best = [each["DataLoader"] for each in ratios], [min(e.values()) for e in ratios]
    target("torch's time over ours, at least", min(torchs), at_least=0.97)
    target("the same, in the geometric mean", statistics.geometric_mean(torchs), at_least=1.3)
    target("the best peer's time over ours, at least", min(best), at_least=0.97)
    target("the same, in the geometric mean", statistics.geometric_mean(best), at_least=1)
    taking(options.rounds)


if __name__ == "__main__":
    main()
