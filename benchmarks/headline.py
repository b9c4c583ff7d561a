"""Three real jobs. pipespan runs untuned and recording, and each peer at the best of a grid.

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
from harness import Results, heading, table, target
from jobs import work
from jobs.contenders import CONTENDERS, GRIDS, Setting, job_named


def run(name: str, who: str, setting: Setting, folder: str, port: int) -> None:
    warnings.simplefilter("ignore")
    build, job = CONTENDERS[who](), job_named(name, Path(folder), port)
    start, times, items = time.perf_counter(), [], 0
    for batch in build(job, *setting):
        times.append(time.perf_counter() - start)
        items += len(batch)
    later = (len(times) - 1 - len(times) // 3) / (times[-1] - times[len(times) // 3])
    found = {"items": items, "rate": items / times[-1], "first": times[0], "later": later}
    print(json.dumps(found))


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


def compare(name: str, folder: str, port: int, rounds: int) -> None:
    settings: dict[str, Setting] = {"pipespan": (0, 0)}
    for who, grid in GRIDS[name].items():
        settings[who] = max(grid, key=lambda each: trial(name, who, each, folder, port)["rate"])
    found: dict[str, list[dict[str, float]]] = defaultdict(list)

    def cost(who: str) -> float:
        found[who].append(trial(name, who, settings[who], folder, port))
        return 1 / found[who][-1]["rate"]

    results = Results({who: functools.partial(cost, who) for who in settings}, rounds, False)
    assert len({each["items"] for some in found.values() for each in some}) == 1
    rows = []
    for who, trials in found.items():
        rate, first, memory = (
            statistics.median(each[key] for each in trials) for key in ("rate", "first", "memory")
        )
        setting = "auto" if who == "pipespan" else "{} × {}".format(*settings[who])
        ratio = f"{results.ratio(who, 'pipespan'):.2f}"
        pairs = zip(found["pipespan"], trials, strict=True)
        later = statistics.median(ours["later"] / its["later"] for ours, its in pairs)
        figures = [f"{rate:,.0f}", ratio, f"{later:.2f}", f"{1000 * first:.0f}", memory // 10**6]
        rows.append([who, setting, *figures])
    heading(name)
    header = ["processes × threads", "items a second", "its time over ours"]
    table(["", *header, "after the first third", "first batch, ms", "peak MB"], rows)
    best = min(results.ratio(who, "pipespan") for who in GRIDS[name])
    target(f"the best peer's time over ours, {name}", best, at_least=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--run", type=json.loads, help=argparse.SUPPRESS)
    parser.add_argument("names", nargs="*", default=GRIDS)
    options = parser.parse_args()
    if options.run:
        return run(*options.run)
    command = [sys.executable, "-c", "from jobs.work import serve; serve()"]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parent) as server,
    ):
        try:
            port = int(server.stdout.readline())
            work.write_pictures(Path(folder))
            work.write_shards(Path(folder))
            for name in options.names:
                compare(name, folder, port, options.rounds)
        finally:
            server.kill()


if __name__ == "__main__":
    main()
