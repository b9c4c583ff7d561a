"""The readers beside bare standard-library loops, torchdata 0.9 and the webdataset package."""

from __future__ import annotations

import bz2
import csv
import gzip
import json
import lzma
import random
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import webdataset
from harness import Results, heading, table, target, timed

import datapipes

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import oracle_tfrecord  # noqa: F401 (it mends the oracle)
from cases_readers import example, tar_bytes, tfrecord_bytes, zip_bytes
from oracle import torchdata_iter

Work = Callable[[], object]


def drain(items: Iterable[Any]) -> None:
    for _ in items:
        pass


def write_files(folder: Path, rows: int) -> None:
    draw = random.Random(0)
    words = [f"word{number}" for number in range(999)] + ["café"]
    texts = [" ".join(draw.choices(words, k=8)) for _ in range(rows)]
    records = [{"id": i, "label": i % 10, "score": i / 8, "text": t} for i, t in enumerate(texts)]
    lines = "".join(f"{text}\n" for text in texts).encode()
    with open(folder / "a.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([records[0].keys(), *(r.values() for r in records)])
    few = range(rows // 50)
    members = [(f"{i}.{e}", draw.randbytes(n)) for i in few for e, n in (("jpg", 9999), ("cls", 1))]
    files = {
        "a.txt": lines,
        "a.gz": gzip.compress(lines, 1),
        "a.bz2": bz2.compress(lines[: len(lines) // 8]),
        "a.xz": lzma.compress(lines[: len(lines) // 4], preset=0),
        "a.jsonl": "".join(f"{json.dumps(record)}\n" for record in records).encode(),
        "a.tar": tar_bytes(members),
        "a.zip": zip_bytes(members),
        "a.tfrecord": tfrecord_bytes(
            example({"image": [data], "label": [7], "tokens": draw.sample(range(50_000), 128)})
            for _, data in members[::2]
        ),
    } | {f"{i}.json": json.dumps(records[i]).encode() for i in few}
    for name, content in files.items():
        (folder / name).write_bytes(content)


# The files to list, the mode to open them in, and the rest of the pipeline.
PIPELINES: dict[str, tuple[str, str, Callable[[Any], Any]]] = {
    "open_files": ("*.json", "r", lambda p: p),
    "read_from_stream": ("a.txt", "b", lambda p: p.read_from_stream(1024)),
    "routed_decode": ("*.json", "b", lambda p: p.routed_decode()),
    "readlines": ("a.txt", "r", lambda p: p.readlines()),
    "parse_csv": ("a.csv", "r", lambda p: p.parse_csv()),
    "parse_csv_as_dict": ("a.csv", "r", lambda p: p.parse_csv_as_dict()),
    "parse_json_files": ("*.json", "r", lambda p: p.parse_json_files()),
    "decompress": ("a.gz", "b", lambda p: p.decompress().read_from_stream(1 << 14)),
    "load_from_bz2": ("a.bz2", "b", lambda p: p.load_from_bz2().read_from_stream(1 << 14)),
    "load_from_xz": ("a.xz", "b", lambda p: p.load_from_xz().read_from_stream(1 << 14)),
    "load_from_zip": ("a.zip", "b", lambda p: p.load_from_zip().read_from_stream()),
    "load_from_tfrecord": ("a.tfrecord", "b", lambda p: p.load_from_tfrecord()),
    "load_from_tar": ("a.tar", "b", lambda p: p.load_from_tar().read_from_stream()),
    "webdataset": ("a.tar", "b", lambda p: p.load_from_tar().read_from_stream().webdataset()),
}


def piped(library: Any, folder: Path, mask: str, mode: str, rest: Callable[[Any], Any]) -> Work:
    if "*" in mask:
        paths = library.FileLister(str(folder), mask)
    else:
        paths = library.IterableWrapper([str(folder / mask)])
    pipe = rest(paths.open_files(mode))
    return lambda: drain(pipe)


def bare(path: Path, read: Callable[[Any], object]) -> Work:
    def work() -> None:
        with open(path, encoding="utf-8") as file:
            read(file)

    return work


def bare_lines(file: Any) -> None:
    for line in file:
        line.rstrip("\n")


def bare_json_lines(file: Any) -> None:
    for line in file:
        json.loads(line)


def ratio(ours: Work, theirs: Work, rounds: int) -> float:
    results = Results({"ours": lambda: timed(ours), "theirs": lambda: timed(theirs)}, rounds)
    return results.ratio("ours", "theirs")


def main(folder: Path, rows: int, rounds: int) -> None:
    write_files(folder, rows)
    ours = {name: piped(datapipes, folder, *parts) for name, parts in PIPELINES.items()}
    ours["parse_jsonl"] = piped(datapipes, folder, "a.jsonl", "r", lambda p: p.parse_jsonl())

    heading("Readers: our time over torchdata 0.9's")
    ratios = {
        name: ratio(ours[name], piped(torchdata_iter, folder, *parts), rounds)
        for name, parts in PIPELINES.items()
    }
    table(["", "ratio"], [(name, f"{value:.2f}") for name, value in ratios.items()])
    target("the slowest reader, over torchdata's", max(ratios.values()), at_most=1.0)

    loops = {
        "readlines": bare(folder / "a.txt", bare_lines),
        "parse_csv": bare(folder / "a.csv", lambda file: drain(csv.reader(file))),
        "parse_csv_as_dict": bare(folder / "a.csv", lambda file: drain(csv.DictReader(file))),
        "parse_jsonl": bare(folder / "a.jsonl", bare_json_lines),
    }
    for name, loop in loops.items():
        target(f"{name}, over a bare loop", ratio(ours[name], loop, rounds), at_most=1.5)
    package = webdataset.WebDataset(str(folder / "a.tar"), shardshuffle=False)
    over_package = ratio(ours["webdataset"], lambda: drain(package), rounds)
    target("tar to samples, over the webdataset package", over_package, at_most=1.0)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), rows=50_000, rounds=7)
