"""On a rank of a job: whether a loop is stuck within a step, as in a collective that others miss.

A stuck thread can store nothing, and may be killed. So another thread looks at it.
"""

from __future__ import annotations

import os
import sys
import threading
import traceback
import weakref
from dataclasses import dataclass
from types import CodeType, FrameType

from _native.stages import running, tallies
from _native.system.clock import now_ns
from instrument.adapters.loop import statements
from instrument.adapters.loop.calls import GENERATOR
from instrument.base import locations
from instrument.base.warning import describe, warn_once
from instrument.reading.tallies import STALL, Stall
from instrument.stage import Stage

LOOK_EVERY_S = 0.25
SHORTEST_NS, USUAL_STEPS = 2_000_000_000, 10  # a stall is longer than both
_COMMUNICATING = ("torch.distributed", "torch.autograd", "torch.nn.parallel")

Stack = list[tuple[CodeType, int]]  # outermost first, each with its line


@dataclass
class _Loop:
    thread: int
    asking: Stack  # as it takes an item
    first_steps: int
    first_at: int
    steps: int = -1
    since: int = 0
    is_stuck: bool = False


_loops: weakref.WeakKeyDictionary[Stage, _Loop] = weakref.WeakKeyDictionary()
_running: list[tuple[int, threading.Event]] = []  # the watching thread's process, and its end


def watch(stage: Stage, caller: FrameType) -> None:
    """`caller` is taking an item that is not the first of its pass."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    if c10d is None or not c10d.is_initialized() or c10d.get_world_size() < 2:
        return
    if (loop := _loops.get(stage)) is None:
        _loops[stage] = _Loop(
            threading.get_ident(), _stack(caller), running.steps_taken(stage), now_ns()
        )
    else:
        loop.thread, loop.asking = threading.get_ident(), _stack(caller)
    if not _running or _running[0][0] != os.getpid():
        _running[:] = [(os.getpid(), ended := threading.Event())]
        threading.Thread(target=_run, args=(ended,), name="pipespan stalls", daemon=True).start()


def stop() -> None:
    _loops.clear()
    for pid, ended in _running:
        if pid == os.getpid():
            ended.set()
    _running.clear()


def before_profile_ends(session: object) -> None:
    """If the other rank has left, the collective raises and does not wait."""
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    raised = _failed_collective(error)
    for stage, loop in list(_loops.items()):
        _note_progress(stage, loop)
        if is_in_a_step(loop.asking, raised) and not loop.is_stuck:
            tallies.put(stage, STALL, Stall(has_failed=True))


def _failed_collective(error: BaseException | None) -> Stack:
    if not isinstance(error, RuntimeError) or error.__traceback__ is None:
        return []
    frames = list(traceback.walk_tb(error.__traceback__))
    if not str(frames[-1][0].f_globals.get("__name__")).startswith(_COMMUNICATING):
        return []
    within = [(f.f_code, line) for f, line in frames if not locations.is_ours(f.f_code.co_filename)]
    return _stack(frames[0][0].f_back) + within


def _run(ended: threading.Event) -> None:
    try:
        while not ended.wait(LOOK_EVERY_S):
            _look(list(_loops.items()))
    except Exception as error:
        warn_once("stalls", f"ranks that wait for one another are not seen: {describe(error)}")


def _look(loops: list[tuple[Stage, _Loop]]) -> None:
    for stage, loop in loops:
        _note_progress(stage, loop)
    # The step of one loop may hold another, such as a validation.
    latest = max((loop.since for _, loop in loops), default=0)
    for stage, loop in (each for each in loops if each[1].since == latest):
        usual = (loop.since - loop.first_at) / max(1, loop.steps - loop.first_steps)
        ns = now_ns() - loop.since
        if ns > max(SHORTEST_NS, USUAL_STEPS * usual) and is_in_a_step(
            loop.asking, _stack(sys._current_frames().get(loop.thread))
        ):
            loop.is_stuck = True
            tallies.put(stage, STALL, Stall(ns))


def _note_progress(stage: Stage, loop: _Loop) -> None:
    if (steps := running.steps_taken(stage)) != loop.steps:
        loop.steps, loop.since = steps, now_ns()
        if loop.is_stuck:
            loop.is_stuck = False
            tallies.put(stage, STALL, Stall())


def _stack(frame: FrameType | None) -> Stack:
    found = []
    while frame is not None:
        if not locations.is_ours(frame.f_code.co_filename):
            found.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back
    return found[::-1]


def is_in_a_step(asking: Stack, now: Stack) -> bool:
    """It has its item, and has not left the innermost loop around the call that took it."""
    if now[: len(asking)] == asking:
        return False
    for depth, (code, line) in reversed(list(enumerate(asking))):
        if code.co_flags & GENERATOR or code.co_name in ("__next__", "next"):
            continue
        statement = statements.of_lines(code).get(line)
        if statement is not None and statement.loop is not None:
            return (
                now[:depth] == asking[:depth]
                and len(now) > depth
                and now[depth][0] is code
                and now[depth][1] in statement.loop
            )
    return False
