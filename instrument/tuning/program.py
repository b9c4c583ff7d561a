"""Tunes the first DataLoader that a program trains with, in the program's own process."""

from __future__ import annotations

import json
import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from types import ModuleType
from typing import Any

from instrument.base.import_hooks import when_imported
from instrument.tuning.tuner import tune

STEPS, FEWEST_STEPS, LONGEST_S = 12, 3, 5.0  # to watch; a sanity check before training takes two


class _Seen(BaseException):
    """Ends the program, through its `except Exception`."""


class _Watcher:
    def __init__(self) -> None:
        self.steps: dict[int, list[tuple[float, float]]] = defaultdict(list)  # wall and CPU time
        self.loaders: dict[int, Any] = {}
        self.is_on, self.pid = True, os.getpid()

    def install(self, data: ModuleType) -> None:
        base = data.dataloader._BaseDataLoaderIter
        initialise, take = base.__init__, base.__next__

        def __init__(iterator: Any, loader: Any, *args: Any) -> None:
            initialise(iterator, loader, *args)
            if self.is_on:
                self.loaders[id(loader.dataset)] = loader

        def __next__(iterator: Any) -> Any:
            if not self.is_on or os.getpid() != self.pid:
                return take(iterator)
            if (since := vars(iterator).pop("_pipespan_since", None)) is not None:
                self._note(id(iterator._dataset), since)
            batch = take(iterator)
            iterator._pipespan_since = time.perf_counter(), time.process_time()
            return batch

        base.__init__, base.__next__ = __init__, __next__

    def _note(self, key: int, since: tuple[float, float]) -> None:
        steps = self.steps[key]
        steps.append((time.perf_counter() - since[0], time.process_time() - since[1]))
        is_long = len(steps) >= FEWEST_STEPS and sum(wall for wall, _ in steps) > LONGEST_S
        if key in self.loaders and (is_long or len(steps) >= STEPS):
            raise _Seen

    def busiest(self) -> tuple[Any, list[tuple[float, float]]]:
        key = max(self.loaders, key=lambda key: len(self.steps[key]))
        return self.loaders[key], self.steps[key]


def _like(steps: list[tuple[float, float]]) -> Callable[[Any], None] | None:
    """Computes and waits as long as the program's own step, which cannot be called."""
    if not steps:
        return None
    wall, cpu = (statistics.median(each) for each in zip(*steps, strict=True))

    def step(batch: Any) -> None:
        until = time.thread_time() + min(wall, cpu)
        while time.thread_time() < until:
            pass
        time.sleep(max(0, wall - cpu))

    return step


def main(seconds: str, result: str, program: str, *args: str) -> None:
    """Writes the result as JSON to that path."""
    watcher = _Watcher()
    when_imported("torch.utils.data", watcher.install)
    sys.argv, sys.path[0] = [program, *args], os.path.dirname(os.path.realpath(program))
    # It stays `__main__` afterwards, for workers that are spawned.
    sys.modules["__main__"] = module = ModuleType("__main__")
    module.__file__ = program
    try:
        with open(program, "rb") as file:
            exec(compile(file.read(), program, "exec"), vars(module))
    except _Seen:
        pass
    except SystemExit as ending:
        if ending.code:
            raise
    watcher.is_on = False
    if watcher.loaders:
        loader, steps = watcher.busiest()
        tuning = tune(loader, _like(steps), float(seconds))
        with open(result, "w") as output:
            json.dump({"text": str(tuning), **tuning.to_dict()}, output)
