"""What recording adds to published programs with workers, and how well the report estimates that.

A machine's speed drifts, and two processes of one program differ by a few percent for life. So a
program is imported once and then forked. The copy that records runs at the same time as a plain
one, and both count the CPU time of all their processes from the first batch on.
Run it in the exam's environment, as `make exam-overhead`.
"""

from __future__ import annotations

import argparse
import functools
import json
import multiprocessing
import os
import runpy
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import psutil
import published
from field.applying import import_as
from harness import heading, mean, show, table, target

NAMES = [
    "ignite_workers",
    "lightning_validation",
    "monai_segmentation",
    "pyg_graphs",
    "timm_randaugment",
    "trainer_images",
]


def cpu_seconds() -> float:
    times = os.times()
    living = sum(sum(each.cpu_times()[:4]) for each in psutil.Process().children(recursive=True))
    return time.process_time() + times.children_user + times.children_system + living


def lengthen_epochs(times: int) -> None:
    """The programs' epochs take about a second, so that a worker's start weighs much."""
    from torch.utils.data import BatchSampler

    batches, length = BatchSampler.__iter__, BatchSampler.__len__
    BatchSampler.__iter__ = lambda self: (each for _ in range(times) for each in batches(self))
    BatchSampler.__len__ = lambda self: times * length(self)


def run_copy(program: Path, workers: int, records: bool, together: Any, results: Any) -> None:
    from torch.utils.data import DataLoader, dataloader

    build, begin, began = DataLoader.__init__, dataloader._BaseDataLoaderIter.__init__, []

    @functools.wraps(build)
    def with_workers(*args: Any, **given: Any) -> None:
        build(*args, **given | {"num_workers": workers})

    def note_the_start(*args: Any) -> None:
        if not began:
            together.wait()
            began.append(cpu_seconds())
        begin(*args)

    DataLoader.__init__, dataloader._BaseDataLoaderIter.__init__ = with_workers, note_the_start
    os.chdir(published.emptied(Path(str(records)).absolute()))
    if records:
        import instrument

        profile = instrument.enable()
    variables = runpy.run_path(str(program), run_name="__main__")  # it keeps the workers alive
    seconds, estimate = cpu_seconds() - began[0], 0.0
    together.wait()
    if records:
        instrument.disable()
        estimate = profile.diagnose().overhead_ns / 1e9
    results.put((records, seconds, estimate))
    del variables


def run_pairs(program: Path, workers: int, longer: int, rounds: int) -> None:
    import_as(program)
    lengthen_epochs(longer)
    context = multiprocessing.get_context("fork")
    for number in range(rounds):
        together, results = context.Barrier(2, timeout=published.TIMEOUT), context.SimpleQueue()
        copies = [
            context.Process(target=run_copy, args=(program, workers, records, together, results))
            for records in (bool(number % 2), not number % 2)
        ]
        for step in (context.Process.start, context.Process.join):
            for copy in copies:
                step(copy)
        if any(copy.exitcode for copy in copies):
            sys.exit("a copy has failed")
        (_, plain, _), (_, recorded, estimate) = sorted([results.get(), results.get()])
        print("\nPAIR", json.dumps([plain, recorded - plain, estimate]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--longer", type=int, default=1, help="how many times each epoch is")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--scratch", type=Path, default=published.ROOT / "build/overhead")
    parser.add_argument("--run", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        return run_pairs(options.run, options.workers, options.longer, options.rounds)
    rows, shares, errors = [], [], []
    for name in options.names:
        folder = published.emptied(options.scratch.absolute() / name)
        command = [sys.executable, Path(__file__).absolute(), *sys.argv[1:]]
        output = published.run(
            [*command, "--run", published.PROGRAMS / f"{name}.py"], folder, "out"
        )
        pairs = [json.loads(row[5:]) for row in output.splitlines() if row.startswith("PAIR ")]
        added = mean([100 * more / plain for plain, more, _ in pairs])
        estimate = statistics.mean(100 * said / plain for plain, _, said in pairs)
        shares.append(added[0])
        if added[0] > added[1]:  # or it is lost in the noise
            errors.append(max(estimate / added[0], added[0] / estimate))
        rows.append([name, f"{pairs[0][0]:.1f}", show(added), f"{estimate:.2f}"])
        print("  ".join(rows[-1]), file=sys.stderr, flush=True)
    heading(f"CPU time that recording adds, with {options.workers} workers")
    table(["program", "CPU seconds", "added, %", "the report's estimate, %"], rows)
    target("percent added, in the median", statistics.median(shares), at_most=1)
    target("the same, at worst", max(shares), at_most=2)
    if errors:
        target("the estimate's largest error, as a factor", max(errors), at_most=1.5)


if __name__ == "__main__":
    main()
