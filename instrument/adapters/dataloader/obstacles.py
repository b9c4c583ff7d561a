"""What would make a change to a DataLoader's workers fail, or give other samples."""

from __future__ import annotations

import contextlib
import multiprocessing
import resource
import shutil
import sys
from collections import Counter
from types import GeneratorType, ModuleType
from typing import Any

from _native.stages import running, tallies
from instrument.adapters.dataloader import places, pricing
from instrument.adapters.dataloader.dataset_state import Container, State, state_of
from instrument.adapters.dataloader.iterations import Iteration
from instrument.adapters.dataloader.randomness import digest_of
from instrument.adapters.patches import Patches
from instrument.adapters.process.shared_memory import FOLDER
from instrument.base import locations
from instrument.base.weak_maps import WeakMap
from instrument.reading.evidence import FOR_WORKERS_ONLY, LIMITS, OBSTACLE, SETTING, SPEEDS, Limits
from instrument.stage import Stage

EVERY_EPOCH_UNTIL = 8  # after that, the dataset is compared in ever fewer


class _Seen:
    def __init__(self) -> None:
        self.epochs = 0
        self.state: State | None = None  # as an epoch began
        self.own_changes: set[str] = set()  # what the dataset changes as it is read


_seen: WeakMap[Stage, _Seen] = WeakMap()


def install(data: ModuleType, patches: Patches) -> None:
    patches.on_undo(_seen.clear)


def note(stage: Stage, kind: str, what: str) -> None:
    tallies.add(stage, OBSTACLE + kind, [1], what)


def before_epoch(loader: Any, iteration: Iteration) -> None:
    if not running.is_recording():
        return
    start = iteration.start
    if not tallies.get(start, SPEEDS):
        _seen[start] = _Seen()
        _note_surroundings(start, loader)
    seen = _seen.setdefault(start, _Seen())
    seen.epochs += 1
    if seen.epochs > EVERY_EPOCH_UNTIL and seen.epochs.bit_count() > 1:
        return
    earlier, now = seen.state, state_of(loader.dataset)
    seen.state = now.without_objects()
    if earlier is None:
        _note_contents(start, loader, now)
    elif changed := [each for each in now.changed_since(earlier) if each not in seen.own_changes]:
        note(start, "epochs", changed[0])


def _note_surroundings(start: Stage, loader: Any) -> None:
    tallies.put(start, SPEEDS, pricing.speeds())
    free = 0
    with contextlib.suppress(FileNotFoundError):  # macOS has no such folder, and no such limit
        free = max(1, shutil.disk_usage(FOLDER).free)
    tallies.put(start, LIMITS, Limits(free, max(0, resource.getrlimit(resource.RLIMIT_NOFILE)[0])))
    if (setting := places.setting_of(loader)) is not None:
        tallies.add(start, SETTING, [1], setting)
    for keyword in (each for each in FOR_WORKERS_ONLY if getattr(loader, each)):
        if keyword != "prefetch_factor" or places.has_own_prefetch(loader):
            note(start, keyword, "")
    if multiprocessing.current_process().daemon:
        note(start, "daemon", "")
    if loader.drop_last and hasattr(type(loader.dataset), "__iter__"):
        note(start, "drop_last", "")


def _note_contents(start: Stage, loader: Any, state: State) -> None:
    if state.handles:
        note(start, "handle", state.handles[0])
    for path in [path for path, value in state.values.items() if value is GeneratorType][:1]:
        note(start, "position", path)
    for kind in [each for each in state.classes if _sets_epochs(each)][:1]:
        note(start, "epochs", f"{kind.__name__}.set_epoch")
    methods = (vars(kind).get(n) for kind in state.classes for n in ("__getitem__", "__iter__"))
    codes = (each.__code__ for each in map(locations.python_function, methods) if each)
    if loader.worker_init_fn is not None:
        note(start, "worker_init_fn", "")
    elif any(
        "get_worker_info" in code.co_names and locations.is_the_programs(code.co_filename)
        for code in codes
    ):
        note(start, "worker_info", "")


def _sets_epochs(kind: type) -> bool:
    """Hugging Face keeps the epoch in shared memory."""
    owners = (base for base in kind.__mro__ if "set_epoch" in vars(base))
    return any(not str(base.__module__).startswith(("datasets.", "datapipes.")) for base in owners)


class Changes:
    """Tells what a dataset with no workers changes itself from what the loop changes in it."""

    def __init__(self, start: Stage) -> None:
        self.start = start
        self.state: State | None = None
        self.draws: dict[str, int] = {}
        self.steps = Counter[tuple[str, int]]()

    def before_fetch(self, dataset: object) -> None:
        earlier, self.state = self.state, state_of(dataset)
        self.draws = {path: digest_of(each) for path, each in self.state.generators.items()}
        if earlier is not None and (changed := self.state.changed_since(earlier)):
            note(self.start, "steered", changed[0])

    def after_fetch(self, dataset: object) -> None:
        assert self.state is not None
        earlier, self.state = self.state, state_of(dataset)
        for path, generator in earlier.generators.items():
            if digest_of(generator) != self.draws[path]:
                note(self.start, "generator", path)
        changed = self.state.changed_since(earlier)
        _seen.setdefault(self.start, _Seen()).own_changes.update(changed)
        for path in changed:
            before, now = earlier.values[path], self.state.values[path]
            may_move = _is_the_programs(path, self.state)
            if may_move and type(before) is int and type(now) is int:
                self.steps[path, now - before] += 1
                if self.steps[path, now - before] > 1:  # a transform's last draw has no stride
                    note(self.start, "position", path)
            elif isinstance(before, Container) and isinstance(now, Container):
                if now.size >= before.size:
                    note(self.start, "cache", path)
                elif may_move:
                    note(self.start, "position", path)


def _is_the_programs(path: str, state: State) -> bool:
    """A library's own datasets are written for workers, whatever they count as they are read."""
    ends = [at for at, letter in enumerate(path) if letter == "."]
    kinds = [state.values.get(path[:end]) for end in ends]
    modules = (sys.modules.get(kind.__module__) for kind in kinds if isinstance(kind, type))
    files = [getattr(module, "__file__", None) for module in modules]
    return not files or any(file is None or locations.is_the_programs(file) for file in files)
