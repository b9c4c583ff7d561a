"""The core calls `inspect_loop` before each pass's first call, and from time to time after that."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import ModuleType

from _native.stages import running
from instrument.adapters.loop import devices, gaps, handoff, reuse, signals, sources, stalls
from instrument.adapters.loop.finding import Finder
from instrument.adapters.loop.gaps import Sampler
from instrument.adapters.patches import Patches
from instrument.adapters.process import shared_memory, shares
from instrument.adapters.process.kept_batches import KeptBatches
from instrument.adapters.process.samples import Digests
from instrument.base import topology
from instrument.base.weak_maps import WeakMap
from instrument.stage import Stage
from instrument.writing import registry


class _OfThisThread(threading.local):
    def __init__(self) -> None:
        self.samplers: WeakMap[Stage, Sampler] = WeakMap()
        self.digests: WeakMap[Stage, Digests] = WeakMap()
        self.kept: WeakMap[Stage, KeptBatches] = WeakMap()
        self.sampling: Sampler | None = None


_here = _OfThisThread()
_finders: list[Finder] = []


def install(module: ModuleType, patches: Patches) -> None:
    global _here
    _here, _finders[:], signals.listeners[:] = _OfThisThread(), [Finder(patches)], [_on_model]
    handoff.install(patches)
    for undo in (signals.listeners.clear, gaps.known_loops.clear, devices.forget, stop_tracing):
        patches.on_undo(undo)
    patches.on_undo(stalls.stop)


def stop_tracing() -> None:
    _end_gap(False)
    for finder in _finders:
        finder.stop()


def _end_gap(counts: bool) -> None:
    sampling, _here.sampling = _here.sampling, None
    if sampling is not None:
        sampling.end(counts)
        if sampling.has_model and not _finders[0].ticks:
            signals.stop_hearing_modules()


def _on_model(kind: int, called: object) -> bool:
    [finder], sampling = _finders, _here.sampling
    if finder.tracer is not None:
        finder.tracer.check(sys._getframe())
    is_jax = type(called).__module__.startswith("jaxlib")
    tracer = finder.tracer if finder.is_searching else sampling.tracer if sampling else None
    if is_jax and tracer is not None:
        tracer.note_model()
    if finder.is_searching or not running.is_recording() or topology.worker() is not None:
        return False
    if sampling is not None and not sampling.has_model:
        sampling.make_plan()  # its first step has not ended, but shows already which loop it is
    if finder.is_new_loop(sys._getframe()) and not handoff.feeds_main():
        _end_gap(False)
        finder.search(kind)
    return finder.tracer is None and not (finder.ticks or finder.nested)


def inspect_loop(stage: Stage, item: int) -> Callable[[tuple[object, ...]], None] | None:
    """A function that it returns is called after the call, with a tuple of the item if any."""
    _end_gap(counts=not stage.aside and item > 0)
    if stage.aside:
        return None
    if item == 0:
        registry.update_rank()
    caller, is_main = sys._getframe(1), threading.get_ident() == threading.main_thread().ident
    running.add(stage, looks=1, looks_with_cuda=devices.in_use())
    if not is_main:
        handoff.follow(stage, item, caller)
    sampler = _here.samplers.get(stage) or _here.samplers.setdefault(stage, Sampler(stage))
    if (finder := _finders[0]).is_searching and stage not in sources.found:
        finder.stop()  # the loop has a loader after all
    traces = sampler.is_due() and not finder.is_searching
    if traces:
        sampler.note_wrappers(caller)
    is_for_main = not is_main and handoff.feeds_main()  # then its own waits are checked
    check = None if is_for_main else devices.begin_check(stage, None if item else devices.OPENING)
    digests = _digests_of(stage, item)
    if stage.definition.get("processes"):
        shared_memory.note(stage)
    if item and is_main:
        stalls.watch(stage, caller)
    kept = _here.kept.get(stage) or _here.kept.setdefault(stage, KeptBatches())
    follows_batch = kept.is_due(stage)
    if not traces and check is None and digests is None and not follows_batch:
        return None

    def afterwards(delivered: tuple[object, ...]) -> None:
        if digests is not None:
            digests.add(stage, delivered)
        if item < reuse.LOOKED_AT and stage.definition.get("role") == "iterator":
            reuse.note_item(stage, delivered)
        if check is not None:
            check()
        if follows_batch and delivered:
            kept.add(stage, delivered[0])
        if traces and delivered:
            _here.sampling = sampler
            sampler.begin(stage, takes_over=is_main)

    return afterwards


def _digests_of(stage: Stage, item: int) -> Digests | None:
    """For a pipe that ranks read with no DataLoader."""
    if item == 0 and stage.definition.get("is_pipe") and shares.has_other_ranks():
        shares.note(stage)
        _here.digests[stage] = Digests(stage)
    digests = _here.digests.get(stage)
    return digests if digests is not None and digests.wants_more else None
