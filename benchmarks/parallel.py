"""Parallel stages beside torchdata.nodes'."""

from __future__ import annotations

import io
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy
import PIL.Image
import pyarrow
import torch
from harness import Results, Trial, heading, table, target, timed
from torchdata import nodes

from datapipes import FileLister, IterableWrapper

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import image_loader

WORKERS, BUFFER = 2, 8  # the maps keep both libraries' default of two items for each worker


def trivial(item: Any) -> Any:
    return item


def sleeping(item: Any) -> Any:
    time.sleep(0.001)
    return item


def jpeg(data: bytes) -> bytes:
    return PIL.Image.open(io.BytesIO(data)).resize((64, 64)).tobytes()


def rate(build: Callable[[], Iterable[Any]]) -> Trial:
    """Leaves out the start and the stop, which take torchdata a while, and the first tenth of the
    items, of which some were made during the start.
    """

    def trial() -> float:
        times = [time.perf_counter_ns() for _ in build()]
        del times[: len(times) // 10]
        return (times[-1] - times[0]) / (len(times) - 1)

    return trial


def pairs(work: Callable[[Any], Any], items: list[Any]) -> dict[str, tuple[Trial, Trial]]:
    source = IterableWrapper(items, deepcopy=False)

    def mapper(kind: str) -> tuple[Trial, Trial]:
        theirs = {"num_workers": WORKERS, "method": kind}
        return (
            rate(lambda: source.parallel_map(work, WORKERS, kind)),
            rate(lambda: nodes.ParallelMapper(nodes.IterableWrapper(items), work, **theirs)),
        )

    return {
        "prefetch": (
            rate(lambda: source.map(work).prefetch(BUFFER)),
            rate(
                lambda: nodes.Prefetcher(nodes.Mapper(nodes.IterableWrapper(items), work), BUFFER)
            ),
        ),
        "threads": mapper("thread"),
        "processes": mapper("process"),
    }


def stages(folder: Path) -> None:
    members = FileLister(folder).open_files("b").load_from_tar()
    pictures = [stream.read() for name, stream in members if name.endswith(".jpg")]
    rows, ratios = [], {}
    for work, items in ((trivial, [0] * 3000), (sleeping, [0] * 250), (jpeg, pictures[:500])):
        for name, (ours, theirs) in pairs(work, items).items():
            results, label = (
                Results({"ours": ours, "theirs": theirs}, 25),
                f"{name}, {work.__name__}",
            )
            ratios[label] = results.ratio("theirs", "ours")
            rows.append([label, *(f"{results.median(who) / 1000:.1f}" for who in results.costs)])
    heading(f"µs an item, with {WORKERS} workers or a prefetch of {BUFFER}")
    table(["", "pipespan", "torchdata.nodes"], rows)
    for label, ratio in ratios.items():
        target(f"times as fast, {label}", ratio, at_least=1)


def large_items() -> None:
    array = numpy.ones(19_000_000, "uint8")
    kinds = {
        "numpy": array,
        "torch": torch.from_numpy(array),
        "Arrow": pyarrow.array(array),
        "bytes": array.tobytes(),
        "nested": {"x": [array[:9_500_000]], "y": (torch.from_numpy(array[9_500_000:]),)},
    }
    source = IterableWrapper(range(40))
    trials = {
        name: rate(lambda item=item: source.parallel_map(lambda _: item, 1, "process"))
        for name, item in kinds.items()
    }
    results = Results(
        {"copy": lambda: timed(lambda: [len(array.copy()) for _ in range(20)], 20)} | trials, 7
    )
    heading("ms for 19 MB to come out of a process")
    table(list(results.costs), [[f"{results.median(name) / 1e6:.1f}" for name in results.costs]])
    for name in kinds:
        target(f"times a copy, {name}", results.ratio(name, "copy"), at_most=5)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        image_loader.write_shards(Path(scratch))
        stages(Path(scratch))
    large_items()
