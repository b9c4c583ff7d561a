"""The core calls `inspect_loop` before each pass's first call, and from time to time after that."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from types import ModuleType

from _native.stages import running
from instrument.adapters.loop import gpu, handoff
from instrument.adapters.loop.wrappers import Sampler
from instrument.adapters.patches import Patches
from instrument.adapters.process import shared_memory
from instrument.adapters.process.samples import Digests, has_other_ranks
from instrument.stage import Stage
from instrument.writing import registry


class _OfThisThread(threading.local):
    def __init__(self) -> None:
        self.samplers: weakref.WeakKeyDictionary[Stage, Sampler] = weakref.WeakKeyDictionary()
        self.digests: weakref.WeakKeyDictionary[Stage, Digests] = weakref.WeakKeyDictionary()
        self.sampling: Sampler | None = None


_here = _OfThisThread()


def install(module: ModuleType, patches: Patches) -> None:
    global _here
    _here = _OfThisThread()
    handoff.install(patches)
    patches.on_undo(stop_sampling)


def stop_sampling(by: Stage | None = None) -> None:
    sampling, _here.sampling = _here.sampling, None
    if sampling is not None:
        sampling.end_gap(by)


def inspect_loop(stage: Stage, item: int) -> Callable[[tuple[object, ...]], None] | None:
    """A function that it returns is called after the call, with a tuple of the item if any."""
    stop_sampling(stage)
    if stage.aside:
        return None
    if item == 0:
        registry.update_rank()
    running.add(stage, looks=1, looks_with_cuda=gpu.is_in_use())
    caller = sys._getframe(1)
    if threading.get_ident() != threading.main_thread().ident:
        handoff.follow(stage, item, caller)
    sampler = _here.samplers.get(stage) or _here.samplers.setdefault(stage, Sampler())
    wrappers = sampler.wanted(caller)
    check = gpu.begin_check(stage) if item else None
    digests = _digests_of(stage, item)
    if stage.definition.get("processes"):
        shared_memory.note(stage)
    if not wrappers and check is None and digests is None:
        return None

    def afterwards(delivered: tuple[object, ...]) -> None:
        if digests is not None:
            digests.add(stage, delivered)
        if check is not None:
            check()
        if wrappers and delivered:
            _here.sampling = sampler
            sampler.begin_gap(stage, wrappers)

    return afterwards


def _digests_of(stage: Stage, item: int) -> Digests | None:
    """For a pipe that ranks read with no DataLoader."""
    if item == 0 and stage.definition.get("is_pipe") and has_other_ranks():
        _here.digests[stage] = Digests(stage)
    digests = _here.digests.get(stage)
    return digests if digests is not None and digests.wants_more else None
