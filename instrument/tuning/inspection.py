"""Learns from a loader's dataset, and from the program around it, which settings are safe."""

from __future__ import annotations

import contextlib
import dis
import pickle
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

from instrument.adapters.dataloader.dataset_state import Container, State, state_of
from instrument.base import hooks, locations, machine
from instrument.tuning.settings import Limits, Setting
from instrument.tuning.sources import bytes_of, is_iterable
from instrument.tuning.stand_in import keeps_its_iterator

SHARE_OF_MEMORY = 0.5
_READERS = {"__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward"}
_BUILDERS = {"__init__", "__post_init__", "__setstate__", "__getstate__"}
# Their `set_epoch` reaches workers that stay, and their private state is made for workers.
_AWARE_OF_WORKERS = ("datapipes", "datasets")


class Inspection:
    """`program` is the code that may change the dataset in an epoch that tuning does not reach."""

    def __init__(self, loader: Any, program: Iterable[CodeType] = ()) -> None:
        self.loader, self.own = loader, Setting.of(loader)
        self._epoch_began = self._latest = state = self._state()
        self._reading, others = _methods(state.classes, loader.collate_fn)
        self._read = {name for code in self._reading for name in code.co_names}
        sampling = _methods(state_of(loader._index_sampler).classes, None)[0]
        self._read_by_sampler = {name for code in sampling for name in code.co_names}
        self._assigned_by_reading = _assigned(self._reading)
        self._moved_itself: set[str] = set()
        self._is_kept, self._against_persistence = False, ""
        self._sampler: State | None = None
        self._drawn = _random_states(state)
        self._handles = state.handles
        is_plain = type(loader) is sys.modules["torch.utils.data"].DataLoader
        self.limits = _of_the_machine()._replace(
            may_be_replaced=is_plain and not is_iterable(loader)
        )
        self._check_sharing(state)
        if keeps_its_iterator(loader):
            self._note_kept_iterator()
        self._check_persistence(state, [c for c in (*program, *others) if c not in self._reading])
        self._check_for_a_model(state_of(loader.dataset))

    def _state(self) -> State:
        """Of all that a worker has a copy of."""
        state = state_of(self.loader.dataset, self.loader.collate_fn)
        internal = tuple(f"{path}._" for path, kind in state.values.items() if _is_aware(kind))
        return state._replace(
            values={p: each for p, each in state.values.items() if not p.startswith(internal)},
            generators={p: e for p, e in state.generators.items() if not p.startswith(internal)},
        )

    def _narrow(self, reason: str, **changes: Any) -> None:
        """The first reason for a limit is the one that the user hears."""
        narrower = self.limits.and_also(self.limits._replace(**changes))
        if narrower != self.limits:
            self.limits = narrower._replace(reasons=(*narrower.reasons, *[reason] * bool(reason)))

    def _keep_workers(self, reason: str) -> None:
        count = self.own.workers
        kept = "The number of workers was kept" if count else "Workers were not tried"
        self._narrow(f"{kept}, as {reason}.", fewest_workers=count, most_workers=count)

    def _keep_persistence(self, reason: str) -> None:
        said = f"Persistent workers are ruled out, as {reason}."
        is_moot = self.own.persistent or self._is_kept or not self.limits.most_workers
        self._narrow("" if is_moot else said, may_persist=False)
        self._against_persistence = self._against_persistence or reason
        if self._is_kept:
            self._note_kept_iterator()
        elif self.limits.must_persist:
            self._keep_workers("they would lose what the dataset keeps from epoch to epoch")

    def _depends_on_the_step(self, reason: str) -> None:
        self._keep_workers(reason)
        self._narrow("", may_persist=False)
        self._narrow(f"Free loading was not timed, as {reason}.", may_load_ahead=False)

    def _keeps_state(self, path: str) -> None:
        """A cache or a counter of epochs would be lost with each epoch's workers."""
        reason = f"reading changes {path}"
        if self._is_kept:
            return
        if self.limits.may_persist:
            self._narrow(
                f"Only persistent workers were tried, as {reason}. If that is a cache, epochs after"
                " the first may gain less.",
                must_persist=True,
            )
        else:
            self._keep_workers(f"{reason}, which they would lose after each epoch")

    def _is_read(self, path: str) -> bool:
        """A dataset may hold much that its samples do not depend on, such as a trainer."""
        return _attributes(path) <= self._read

    def _check_sharing(self, state: State) -> None:
        if is_iterable(self.loader) and not _divides_among_workers(self.loader, self._read):
            self._keep_workers("an epoch of this iterable dataset may depend on their number")
        for path in state.handles[:1]:
            self._keep_workers(f"workers would share the open file or connection {path}")
        if self.own.workers and self.loader.worker_init_fn:  # it does not run without workers
            self._narrow("", fewest_workers=1)

    def _check_persistence(self, state: State, others: list[CodeType]) -> None:
        for kind in state.classes:
            if (method := getattr(kind, "set_epoch", None)) and not _is_aware(method):
                self._keep_persistence(f"they would not hear of {kind.__name__}.set_epoch")
        if any(_reads_a_seed(set(code.co_names), self.own) for code in self._reading):
            self._keep_persistence("the dataset reads its worker's seed, which would stay the same")
        assigned = _assigned(others)
        for path in filter(self._is_read, state.values):
            if _name(path) in assigned:
                self._keep_persistence(f"the program assigns to {path}")
        if is_iterable(self.loader) and not self.own.workers:
            own = [code for code in self._reading if locations.is_the_programs(code.co_filename)]
            assigned = _assigned(own)
            for path in (path for path in state.values if _name(path) in assigned):
                self._keeps_state(path)

    def _check_for_a_model(self, state: State) -> None:
        for path, value in state.values.items():
            if path.endswith("._parameters") and isinstance(value, Container) and value.size:
                model = re.split(r"\._modules|\._parameters", path)[0]
                if self._is_read(model):
                    self._depends_on_the_step(f"the dataset uses the model {model}")

    @contextlib.contextmanager
    def watching_a_batch(self, follows_a_step: bool) -> Iterator[None]:
        """Tells what reading changes from what the program's step does. It is slow."""
        if keeps_its_iterator(self.loader):
            self._note_kept_iterator()
        before, sampler = self._state(), state_of(self.loader._index_sampler)
        if follows_a_step and self._sampler is not None:
            changed = list(filter(self._is_read, before.changed_since(self._latest)))
            drawn = sampler.changed_since(self._sampler)
            changed += [path for path in drawn if _attributes(path) <= self._read_by_sampler]
            for path in changed[:1]:
                self._depends_on_the_step(f"the program changes {path} between batches")
        modules = sys.modules["torch.nn.modules.module"]
        try:
            with modules.register_module_forward_pre_hook(self._hear_module):
                yield
        finally:
            self._latest, self._sampler = self._state(), state_of(self.loader._index_sampler)
        if not self.own.workers:
            self._after_reading_here(before)

    def _hear_module(self, module: Any, inputs: object) -> None:
        is_reading = any(frame.f_code.co_name == "fetch" for frame in _frames())
        if is_reading and any(each.requires_grad for each in module.parameters(recurse=False)):
            self._depends_on_the_step("loading runs a model")

    def _after_reading_here(self, before: State) -> None:
        now = self._latest
        self._check_sharing(now)
        self._handles = now.handles
        for path in now.changed_since(before):
            self._moved_itself.add(path)
            self._keeps_state(path)
        is_seeded = self.loader.worker_init_fn or self._read & {"get_worker_info", "initial_seed"}
        for path, drawn in _random_states(now).items():
            if drawn != self._drawn.get(path, drawn) and not is_seeded:
                self._keep_workers(
                    f"each would draw the same numbers from {path}. Seed it in a worker_init_fn"
                )

    def _note_kept_iterator(self) -> None:
        """Such a loader's workers stay, whatever `persistent_workers` says."""
        self._is_kept = True
        if self._against_persistence and not self.own.workers:
            self._keep_workers(f"this loader would keep them, and {self._against_persistence}")

    def look_again(self) -> None:
        """Within an epoch: the program may change the dataset only now and then."""
        before, self._latest = self._latest, self._state()
        for path in self._latest.changed_since(before):
            is_its_own = path in self._moved_itself or _name(path) in self._assigned_by_reading
            if (
                self._is_read(path)
                and not is_its_own
                and type(before.values[path]) is not Container
            ):
                self._depends_on_the_step(f"the program changes {path} between batches")

    def weigh(self, batch: object) -> None:
        self._narrow("", batch_bytes=bytes_of(batch))

    def has_opened_files(self) -> bool:
        """After a trial without workers: any that started now would share them."""
        return bool(set(self._state().handles) - set(self._handles))

    def begin_epoch(self, loader: Any) -> None:
        if loader is not self.loader:
            self.loader = loader
            self._keep_persistence("the program makes a new loader for each epoch")
        before, self._latest = self._epoch_began, self._state()
        self._epoch_began = self._latest
        for path in self._epoch_began.changed_since(before):
            if path not in self._moved_itself:
                self._keep_persistence(f"{path} changes from epoch to epoch")
        if set(self._epoch_began.handles) - set(self._handles):
            self._check_sharing(self._epoch_began)


def code_on_the_stack() -> list[CodeType]:
    """The program's own, with all that it defines."""
    own = [f.f_code for f in _frames() if locations.is_the_programs(f.f_code.co_filename)]
    return [code for outer in own for code in _within(outer)]


def _frames() -> Iterator[Any]:
    frame: Any = sys._getframe()
    while (frame := frame.f_back) is not None:
        yield frame


def _within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _within(inner)


def _methods(classes: set[type], collate: Any) -> tuple[list[CodeType], list[CodeType]]:
    """The code that reading a batch may run, judged by names; and the program's other methods."""
    by_name: dict[str, list[Any]] = {"__call__": [locations.python_function(collate)]}
    for base in {base for kind in classes for base in kind.__mro__}:
        for name, member in list(vars(base).items()):
            member = member.fget if isinstance(member, property) else member
            if callable(member):
                by_name.setdefault(name, []).append(locations.python_function(member))
    reading, pending = list[CodeType](), list(_READERS)
    while pending:
        for function in filter(None, by_name.pop(pending.pop(), ())):
            reading += (codes := list(_within(function.__code__)))
            for name in {name for code in codes for name in code.co_names}:
                called = function.__globals__.get(name)
                if type(called) is type(function) and called.__code__ not in reading:
                    by_name.setdefault(name, []).append(called)
                pending.append(name)
    others = [each.__code__ for some in by_name.values() for each in some if each]
    return reading, [code for code in others if locations.is_the_programs(code.co_filename)]


def _assigned(codes: Iterable[CodeType]) -> set[str]:
    running = (code for code in codes if code.co_name not in _BUILDERS)
    return {
        step.argval
        for code in running
        for step in dis.get_instructions(code)
        if step.opname in ("STORE_ATTR", "STORE_GLOBAL")
    }


def _reads_a_seed(names: set[str], own: Setting) -> bool:
    """Without workers, `torch.initial_seed()` is the same in each epoch already."""
    return {"get_worker_info", "seed"} <= names or ("initial_seed" in names and own.workers > 0)


def _attributes(path: str) -> set[str]:
    return set(re.findall(r"\.(\w+)", path))


def _name(path: str) -> str:
    return path.rpartition(".")[2]


def _is_aware(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).partition(".")[0] in _AWARE_OF_WORKERS


def _divides_among_workers(loader: Any, names_read: set[str]) -> bool:
    if loader.drop_last:  # each worker drops a last batch of its own
        return False
    for knows in hooks.divides_among_workers:
        if (answer := knows(loader.dataset)) is not None:
            return answer
    return _is_aware(type(loader.dataset)) or {"get_worker_info", "num_workers"} <= names_read


def _random_states(state: State) -> dict[str, object]:
    return {
        path: each.get_state().tolist() if hasattr(each, "manual_seed") else pickle.dumps(each)
        for path, each in state.generators.items()
    }


def _of_the_machine() -> Limits:
    ranks = machine.local_ranks() or 1
    shared = memory = round(SHARE_OF_MEMORY * machine.available_bytes() / ranks)
    with contextlib.suppress(OSError):
        shared = round(SHARE_OF_MEMORY * shutil.disk_usage("/dev/shm").free / ranks)
    return Limits(machine.cores() / (machine.ranks_on_these_cores() or 1), memory, shared)
