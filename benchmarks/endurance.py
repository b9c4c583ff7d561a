"""Fit to leave on: a long soak, growth with size, and SIGKILL at random moments."""

from __future__ import annotations

import multiprocessing
import os
import random
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

import pyarrow.compute as pc
from harness import Results, heading, table, target, timed

import export
import instrument
from datapipes import IterableWrapper
from instrument.writing.options import DEFAULT_MAX_BYTES

FORK = multiprocessing.get_context("fork")


def chain(items: int, maps: int = 5):
    pipe = IterableWrapper(range(items))
    for _ in range(maps):
        pipe = pipe.map(abs)
    return pipe


def resident_megabytes() -> float:
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def soak() -> None:
    items, passes = 1_000_000, 34
    heading(f"A soak of {6 * items * passes // 10**6} million spans at the defaults")
    pipe = chain(items)
    deque(pipe, maxlen=0)
    bare, memory, disk = resident_megabytes(), [], []
    with instrument.profile() as prof:
        for _ in range(passes):
            deque(pipe, maxlen=0)
            memory.append(resident_megabytes() - bare)
            disk.append(sum(entry.stat().st_size for entry in os.scandir(prof.directory)))
    target("MB above the bare loop", max(memory), at_most=64)
    target("journal over max_bytes", max(disk) / DEFAULT_MAX_BYTES, at_most=1)
    kept = sum(batch.num_rows for batch in prof.capture().batches())
    assert [stage.items for stage in prof.stages()] == [items * passes] * 6
    assert kept + prof.dropped == 6 * (items + 1) * passes
    print(f"       totals exact; the journal holds the last {kept:,} spans")


def growth() -> None:
    def together(make: Callable[..., object], count: int) -> None:
        runners = [make(target=deque, args=(chain(2_000), 0)) for _ in range(count)]
        for runner in runners:
            runner.start()
        for runner in runners:
            runner.join()

    sizes = {
        "spans": lambda n: deque(chain(50_000 * n), maxlen=0),
        "stages": lambda n: deque(chain(1_000, 50 * n), maxlen=0),
        "threads": lambda n: together(threading.Thread, 20 * n),
        "workers": lambda n: together(FORK.Process, 5 * n),
    }

    def cost(work: Callable[[int], None], size: int) -> Callable[[], float]:
        def run() -> None:
            with instrument.profile() as prof:
                work(size)
            prof.report()

        return lambda: timed(run)

    heading("Recording and reporting ten times as much")
    for name, work in sizes.items():
        results = Results({"small": cost(work, 1), "large": cost(work, 10)}, rounds=7)
        target(
            f"times as long for ten times the {name}", results.ratio("large", "small"), at_most=10
        )


def victim(directory: Path, delivered) -> None:
    instrument.enable(directory=directory, max_bytes=None)
    for delivered.value, _ in enumerate(chain(10**12, 2), 1):
        pass


def kills(count: int = 200) -> None:
    heading(f"{count} SIGKILLs at random moments")
    chance, whole, spans = random.Random(0), 0, 0
    for _ in range(count):
        with tempfile.TemporaryDirectory() as directory:
            delivered = FORK.RawValue("q")
            process = FORK.Process(target=victim, args=(directory, delivered))
            process.start()
            while not delivered.value:
                time.sleep(0.0002)
            time.sleep(chance.uniform(0, 0.03))
            process.kill()
            process.join()
            found = export.to_arrow(instrument.load(directory)).filter(pc.field("outcome") == "ok")
            each = found.group_by("name").aggregate([("item", "count_distinct"), ("item", "max")])
            distinct = each["item_count_distinct"].to_pylist()
            whole += (
                len(distinct) == 3
                and min(distinct) >= delivered.value
                and sum(distinct) == len(found)
                and distinct == [last + 1 for last in each["item_max"].to_pylist()]
            )
            spans += len(found)
    table(["kills", "spans checked"], [(count, f"{spans:,}")])
    target("runs with every finished span, once", whole, at_least=count)


if __name__ == "__main__":
    soak()
    growth()
    kills()
