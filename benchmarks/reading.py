"""Reading a profile: the report, averages, Parquet export and merging, in time and memory."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import warnings
from collections import deque
from pathlib import Path

import pyarrow.parquet as pq
import torch
from harness import Results, heading, table, target, timed
from overhead import identity, torch_profile
from torch.utils.data.datapipes.iter import IterableWrapper as TorchWrapper

import export
import instrument
from datapipes import IterableWrapper
from export.parquet_writer import WRITER_OPTIONS


def five_maps(pipe):
    for _ in range(5):
        pipe = pipe.map(identity)
    return pipe


def record(spans: int, directory: Path, prefetched: bool = False) -> instrument.Profile:
    pipe = five_maps(IterableWrapper(range(spans // 6)))
    with instrument.profile(directory=directory, max_bytes=None) as prof:
        deque(pipe.batch(16).prefetch(64) if prefetched else pipe, maxlen=0)
    return prof


def in_new_process(imports: str, statement: str) -> tuple[float, float]:
    """The statement's seconds, and the process's peak megabytes."""
    source = f"""if True:
        import time
        {imports}
        start = time.perf_counter()
        {statement}
        seconds = time.perf_counter() - start
        peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
        print(seconds, int(peak.split()[1]) / 1000)
    """
    seconds, megabytes = subprocess.check_output([sys.executable, "-c", source]).split()
    return float(seconds), float(megabytes)


def report(folder: Path) -> None:
    heading("report() on 10 million spans, with a queue among them")
    export.to_parquet(record(10_000_000, folder / "run", True), folder / "run.parquet")
    for name, read in (("run", "instrument.load"), ("run.parquet", "export.read_parquet")):
        statement = f"{read}({str(folder / name)!r}).report()"
        seconds, megabytes = in_new_process("import export, instrument", statement)
        target(f"seconds, from {name}", seconds, at_most=2)
        target(f"MB, from {name}", megabytes, at_most=500)


def averages(folder: Path) -> None:
    record(600_000, folder / "averages")

    def theirs() -> float:
        with torch_profile() as prof:
            deque(five_maps(TorchWrapper(range(2_000))), maxlen=0)
        return timed(prof.key_averages) / len(prof.events())

    def ours() -> float:
        return timed(lambda: instrument.load(folder / "averages").key_averages(), 600_000)

    results = Results({"torch": theirs, "pipespan": ours}, rounds=5)
    heading("key_averages(), reading included")
    table(["", "ns a span"], [(name, f"{results.median(name):,.1f}") for name in results.costs])
    target("times faster than torch", results.ratio("torch", "pipespan"), at_least=1000)


def parquet(folder: Path) -> None:
    spans, path = 3_000_000, folder / "five.parquet"
    prof = record(spans, folder / "five")
    in_memory, plain = prof.capture().table(), export.to_arrow(prof)

    def write(rows, **options) -> float:
        return timed(lambda: pq.write_table(rows, folder / "peer.parquet", **options), spans)

    results = Results(
        {
            "to_parquet": lambda: timed(lambda: export.to_parquet(prof, path), spans),
            "pyarrow, same options": lambda: write(in_memory, **WRITER_OPTIONS),
            "pyarrow, its defaults": lambda: write(plain),
        },
        rounds=5,
    )
    heading("to_parquet, five identity maps")
    table(["", "M rows/s"], [(n, f"{1000 / results.median(n):.1f}") for n in results.costs])
    for peer in list(results.costs)[1:]:
        target(f"share of the rate of {peer}", results.ratio(peer, "to_parquet"), at_least=0.5)
    target("bytes a span", path.stat().st_size / spans, at_most=8)
    record(50_000_000, folder / "large")
    statement = f"export.to_parquet(instrument.load({str(folder / 'large')!r}), {str(path)!r})"
    target(
        "MB for 50 million spans",
        in_new_process("import export, instrument", statement)[1],
        at_most=500,
    )


def merging(folder: Path) -> None:
    heading("Merging ranks' parts of 12,000 spans each into one file")
    for rank in range(512):
        os.environ["RANK"] = str(rank)
        with instrument.profile() as prof:
            deque(five_maps(IterableWrapper(range(2_000))), maxlen=0)
        for ranks in (64, 512) if rank < 64 else (512,):
            export.to_parquet(prof, f"{folder}/ranks{ranks}/")
    del os.environ["RANK"]
    figures = {}
    for ranks in (64, 512):
        statement = (
            f"merged = export.read_parquet('{folder}/ranks{ranks}'); merged.report(); "
            f"export.to_parquet(merged, '{folder}/merged.parquet')"
        )
        figures[ranks] = min(in_new_process("import export", statement) for _ in range(3))
    table(["ranks", "s", "MB"], [(n, f"{s:.2f}", f"{mb:.0f}") for n, (s, mb) in figures.items()])
    target("time for a part, at 512 over at 64", figures[512][0] / 8 / figures[64][0], at_most=1.25)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for part in (report, averages, parquet, merging):
        with tempfile.TemporaryDirectory() as scratch:
            part(Path(scratch))
