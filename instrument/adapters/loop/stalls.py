"""On a rank of a job: whether a loop is stuck within a step, as in a collective that others miss.

A stuck thread can store nothing, and may be killed. So another thread looks at it.
"""

from __future__ import annotations

import os
import sys
import threading
import traceback
from dataclasses import dataclass
from types import CodeType, FrameType

from _native.stages import running, tallies
from _native.system.clock import now_ns
from instrument.adapters.loop import statements
from instrument.adapters.loop.calls import GENERATOR
from instrument.base import locations
from instrument.base.warning import describe, warn_once
from instrument.base.weak_maps import WeakMap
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
    stuck_ns: int = 0  # the longest that its latest step was seen to last


_loops: WeakMap[Stage, _Loop] = WeakMap()
_lock = threading.RLock()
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
    if not _is_watching():
        _running[:] = [(os.getpid(), ended := threading.Event())]
        threading.Thread(target=_run, args=(ended,), name="pipespan stalls", daemon=True).start()


def _is_watching() -> bool:
    return bool(_running) and _running[0][0] == os.getpid()


def stop() -> None:
    _loops.clear()
    if _is_watching():
        _running[0][1].set()
    _running.clear()


def before_profile_ends(session: object) -> None:
    """If the other rank has left, the collective raises and does not wait."""
    if not _is_watching():  # a forked child has neither the thread nor a free lock
        return
    with _lock:
        for stage, loop in list(_loops.items()):
            _note_progress(stage, loop)
            _store(stage, loop, sys.exc_info()[1])
        _loops.clear()  # another profile's are known again at their next look


def _run(ended: threading.Event) -> None:
    try:
        while not ended.wait(LOOK_EVERY_S):
            with _lock:
                _look(list(_loops.items()))
    except Exception as error:
        warn_once("stalls", f"ranks that wait for one another are not seen: {describe(error)}")


def _look(loops: list[tuple[Stage, _Loop]]) -> None:
    for stage, loop in loops:
        _note_progress(stage, loop)
    # The step of one loop may hold another, such as a validation.
    latest = max((loop.since for _, loop in loops), default=0)
    for stage, loop in loops:
        usual = (loop.since - loop.first_at) / max(1, loop.steps - loop.first_steps)
        ns = now_ns() - loop.since
        is_long = loop.since == latest and ns > max(SHORTEST_NS, USUAL_STEPS * usual)
        if is_long and _is_in_its_step(loop):
            loop.stuck_ns = ns
        if loop.stuck_ns:
            _store(stage, loop, None)


def _note_progress(stage: Stage, loop: _Loop) -> None:
    if (steps := running.steps_taken(stage)) != loop.steps:
        if loop.stuck_ns:
            tallies.put(stage, STALL, Stall())
        loop.steps, loop.since, loop.stuck_ns = steps, now_ns(), 0


def _store(stage: Stage, loop: _Loop, error: BaseException | None) -> None:
    """A step that has ended with no error was only long."""
    error = getattr(sys, "last_value", None) if error is None else error
    frames = [] if error is None else list(traceback.walk_tb(error.__traceback__))
    raised = _stack(frames[0][0].f_back) if frames else []
    raised += [
        (f.f_code, line) for f, line in frames if not locations.is_ours(f.f_code.co_filename)
    ]
    if raised and is_in_a_step(loop.asking, raised):
        module = str(frames[-1][0].f_globals.get("__name__"))
        has_failed = isinstance(error, RuntimeError) and module.startswith(_COMMUNICATING)
        tallies.put(stage, STALL, Stall(loop.stuck_ns, has_failed))
    elif loop.stuck_ns:
        tallies.put(stage, STALL, Stall(loop.stuck_ns * _is_in_its_step(loop)))


def _is_in_its_step(loop: _Loop) -> bool:
    return is_in_a_step(loop.asking, _stack(sys._current_frames().get(loop.thread)))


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
