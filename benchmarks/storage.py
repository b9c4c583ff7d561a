"""The caching, saving and remote pipes beside torchdata 0.9's. An argument scales the work."""

from __future__ import annotations

import gc
import hashlib
import io
import os
import shutil
import sys
import tarfile
import tempfile
import warnings
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from harness import Results, Trial, heading, table, target, timed

import datapipes

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import file_server
from oracle import torchdata_iter, torchdata_map

SMALL, LARGE = b"a line of text.\n" * 256, b"a line of text.\n" * 2**18
# Given a library and an empty folder, prepares the items that are to be timed.
Case = Callable[[Any, str], Iterable[Any]]


def path_in(folder: str, name: str) -> str:
    return f"{folder}/{os.path.basename(name)}"


def as_stream(name: str) -> tuple[str, io.BytesIO]:
    return name, io.BytesIO(SMALL)


def read(item: tuple[str, Any]) -> Any:
    return item[1].read()


def warmed(pipe: Any) -> Any:
    deque(pipe, maxlen=0)
    return pipe


def cases(inputs: str, scale: float) -> dict[str, Case]:
    names = [str(number) for number in range(int(300 * scale))]
    numbers, pairs = range(int(20_000 * scale)), [(name, SMALL) for name in names]
    paths = [f"{inputs}/files/{name}" for name in names]
    hashes = dict.fromkeys([*names, *paths], hashlib.sha256(SMALL).hexdigest())
    warmed(datapipes.Saver([(path, SMALL) for path in paths], "wb"))
    with tarfile.open(archive := f"{inputs}/all.tar", "w") as packed:
        packed.add(f"{inputs}/files", "files")
    server = file_server.shared()
    server.files.update(small=SMALL, large=LARGE, lines=SMALL * 50)

    def of(lib: Any, items: Iterable[Any]) -> Any:
        return lib.IterableWrapper(items, deepcopy=False)

    def fetched(lib: Any, name: str, count: int) -> Any:
        return of(lib, [server.url(f"files/{name}")] * count).read_from_http()

    def cached(lib: Any, out: str) -> Any:
        missing = of(lib, names).on_disk_cache(partial(path_in, out))
        return missing.map(as_stream).end_caching(same_filepath_fn=True)

    def extracted(lib: Any, out: str) -> Any:
        members = of(lib, [archive]).on_disk_cache(partial(path_in, out)).open_files("b")
        return members.load_from_tar().end_caching(filepath_fn=partial(path_in, out))

    def looked_up(lib: Any, out: str) -> Any:
        wrapper = (lib if lib is datapipes else torchdata_map).SequenceWrapper
        return map(wrapper(numbers).in_memory_cache().__getitem__, [*numbers, *numbers])

    return {
        "in_memory_cache, filling": lambda lib, out: of(lib, numbers).in_memory_cache(),
        "in_memory_cache, with a size": lambda lib, out: of(lib, pairs * 20).in_memory_cache(512),
        "in_memory_cache, full": lambda lib, out: warmed(of(lib, numbers).in_memory_cache()),
        "in_memory_cache, map-style": looked_up,
        "on_disk_cache, missing": cached,
        "on_disk_cache, cached": lambda lib, out: warmed(cached(lib, out)),
        "on_disk_cache, extracting": extracted,
        "on_disk_cache, extracted": lambda lib, out: warmed(extracted(lib, out)),
        "check_hash, bytes": lambda lib, out: of(lib, pairs * 10).check_hash(hashes),
        "check_hash, files": lambda lib, out: of(lib, paths).open_files("b").check_hash(hashes),
        "save_to_disk": lambda lib, out: of(lib, pairs).save_to_disk("wb", partial(path_in, out)),
        "read_from_http": lambda lib, out: map(read, fetched(lib, "small", len(names) // 10)),
        "read_from_http, 4 MiB": lambda lib, out: map(read, fetched(lib, "large", 5)),
        "read_from_http, lines": lambda lib, out: fetched(lib, "lines", 1).readlines(),
        "list_files_by_fsspec": lambda lib, out: lib.FSSpecFileLister(f"{inputs}/files", "*0"),
        "open_files_by_fsspec": lambda lib, out: map(read, of(lib, paths).open_files_by_fsspec()),
        "save_by_fsspec": lambda lib, out: of(lib, pairs).save_by_fsspec(
            "wb", partial(path_in, out)
        ),
    }


def trial(case: Case, lib: Any, parent: str) -> Trial:
    def run() -> float:
        out = tempfile.mkdtemp(dir=parent)
        items, seen = case(lib, out), []
        cost = timed(lambda: seen.extend(None for _ in items))
        shutil.rmtree(out)
        return cost / len(seen)

    return run


def main(scale: float) -> None:
    gc.freeze()  # or each trial would wait for a collection of all that torch has imported
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name, case in cases(folder, scale).items():
            libraries = {"ours": datapipes, "theirs": torchdata_iter}
            results = Results({n: trial(case, lib, folder) for n, lib in libraries.items()}, 11)
            costs = [f"{results.median(n) / 1000:,.2f}" for n in libraries]
            rows.append((name, *costs, results.ratio("theirs", "ours")))
    heading("Caching, saving and remote pipes, for each item; files are 4 KiB")
    table(
        ["", "pipespan, µs", "torchdata 0.9, µs", "times faster"],
        [(*row[:3], f"{row[3]:,.2f}") for row in rows],
    )
    for name, _, _, faster in rows:
        target(f"times faster than torchdata, {name}", faster, at_least=1)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(float(sys.argv[1]) if len(sys.argv) > 1 else 1.0)
