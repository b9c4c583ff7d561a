"""Runs a program several times with no profiler, with other keywords for some of its DataLoaders.

`applying.py PROGRAM PLAN`. The plan is JSON: a list of runs, each a list of `[dataset, place,
keywords]`. They apply to a loader over a dataset of that class that is built under that
`file.py:line`. Each run is a fork of this process, made after the program's imports, and prints
`RUN` and its figures. It knows nothing of pipespan.
"""

from __future__ import annotations

import ast
import functools
import json
import os
import runpy
import sys
import time
import traceback
from pathlib import Path
from typing import Any

MOST_VALUES = 32  # of a sample, by which it is told from others


def import_as(program: Path) -> None:
    sys.argv[:], sys.path[0] = [str(program)], str(program.parent)
    sys.path.append(str(Path(__file__).parent))
    body = ast.parse(program.read_text()).body
    imports = [each for each in body if isinstance(each, ast.Import | ast.ImportFrom)]
    exec(compile(ast.Module(list(imports), []), str(program), "exec"), {})


def first_array(batch: Any) -> Any:
    if hasattr(batch, "shape"):
        return batch
    members = batch.values() if hasattr(batch, "values") else batch
    is_nested = hasattr(batch, "values") or isinstance(batch, list | tuple)
    found = map(first_array, list(members)[:8] if is_nested else ())
    return next((each for each in found if each is not None), None)


def watch(changes: list[Any], figures: dict[str, Any], samples: set[bytes]) -> None:
    import torch
    from torch.utils.data import DataLoader, dataloader

    build, base = DataLoader.__init__, dataloader._BaseDataLoaderIter
    begin, take = base.__init__, base.__next__

    @functools.wraps(build)
    def __init__(loader: Any, dataset: Any, *args: Any, **given: Any) -> None:
        stack = traceback.extract_stack()
        places = {f"{Path(frame.filename).name}:{frame.lineno}" for frame in stack}
        for name, place, keywords in changes:
            if type(dataset).__name__ == name and place in places:
                given |= keywords
                figures["applied"] += 1
        build(loader, dataset, *args, **given)

    def begun(*args: Any) -> None:
        figures.setdefault("began", time.perf_counter())
        begin(*args)

    def __next__(iterator: Any) -> Any:
        try:
            batch = take(iterator)
        finally:
            figures["seconds"] = time.perf_counter() - figures["began"]
        figures["batches"] += 1
        if torch.is_tensor(rows := first_array(batch)) and rows.dim() and rows.numel():
            rows = rows.detach().reshape(len(rows), -1)
            rows = rows[:, :: 1 + rows.shape[1] // MOST_VALUES].double().numpy()
            samples.update(map(bytes, rows))
        return batch

    DataLoader.__init__, base.__init__, base.__next__ = __init__, begun, __next__


def run(program: Path, changes: list[Any]) -> None:
    figures: dict[str, Any] = {"applied": 0, "batches": 0}
    samples: set[bytes] = set()
    watch(changes, figures, samples)
    runpy.run_path(str(program), run_name="__main__")
    print("\nRUN", json.dumps(figures | {"distinct": len(samples)}), flush=True)


if __name__ == "__main__":
    path, plan = Path(sys.argv[1]), json.loads(sys.argv[2])
    import_as(path)
    import torch  # noqa: F401 (after the program has set the number of threads)

    for each in plan:
        sys.stdout.flush()
        if not (child := os.fork()):
            run(path, each)
            break
        if os.waitpid(child, 0)[1]:
            print("\nRUN null", flush=True)
