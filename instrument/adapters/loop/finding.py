"""Finds a loop that reads no stage, and makes a stage of whatever gives it data."""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from types import CodeType, FrameType
from typing import Any

from _native.adapters import generators
from _native.lines.steps import Call, Line, StepTracer
from _native.stages.proxies import call
from _native.system.clock import now_ns
from instrument.adapters.loop import calls, gaps, sources, statements, swapping
from instrument.adapters.loop.calls import BACKWARD, FORWARD
from instrument.adapters.loop.plans import Plan, Source
from instrument.adapters.loop.sources import Stages
from instrument.adapters.patches import Patches
from instrument.base import locations
from instrument.base.warning import left_out
from instrument.stage import Stage

# How often a line must run the model to be a loop's. With gradients a backward pass is due, and
# until then it may be a loop over a model's layers or over a sequence.
BACKWARD_PASSES, FORWARD_PASSES, MOST_FORWARD_PASSES = 3, 4, 256
PATIENCE_NS = 2_000_000_000
_NESTED = 0x10  # a flag of a code


class _Nested:
    """A source that is defined in a function, which may make another one for the next epoch."""

    def __init__(self, stages: Stages) -> None:
        self.stages, self.calls = stages, -1
        self.silence = self.longest = 0  # in calls of the model

    def is_lost(self) -> bool:
        if self.stages.calls != self.calls:
            self.longest = max(self.longest, self.silence)
            self.calls, self.silence = self.stages.calls, 0
            return False
        self.silence += 1
        return self.silence == 2 * self.longest + 2


class Finder:
    """Follows one thread from a model's call, until some line has run the model a few times."""

    def __init__(self, patches: Patches) -> None:
        self.patches = patches
        self.tracer: StepTracer | None = None
        self.thread = self.began_at = 0
        self.ignored, self.to_ignore = 0, 0  # signals, after searches that found no loop
        self.generators: dict[CodeType, weakref.ref[Any]] = {}
        self.timed: dict[CodeType, sources.ByCaller] = {}  # by function
        self.nested: dict[CodeType, _Nested] = {}  # by the loop's code
        self.ticks: dict[tuple[CodeType, int], Stage] = {}  # by the line that runs the model

    @property
    def is_searching(self) -> bool:
        here = self.tracer is not None and self.thread == threading.get_ident()
        return here and self.tracer.is_running  # type: ignore[union-attr]

    def is_new_loop(self, frame: FrameType | None) -> bool:
        """For a model's call. In a loop with no data to time, this is what marks a step."""
        while frame is not None:
            code = frame.f_code
            if (loops := gaps.known_loops.get(code)) is not None:
                number = frame.f_lineno
                if (stage := self.ticks.get((code, number))) is not None:
                    call(stage, tuple, ())
                if any(lines is None or number in lines for lines in loops):
                    return code in self.nested and self.nested[code].is_lost()
            frame = frame.f_back
        self.ignored += 1
        return self.ignored > self.to_ignore

    def search(self, kind: int) -> None:
        # A search that has run out of events goes on with what it has learnt.
        tracer = self.tracer = self.tracer or StepTracer(calls.classify)
        tracer.on_model, tracer.on_generator = None, self._note_generator
        self.thread, self.began_at = threading.get_ident(), now_ns()
        self.ignored, self.to_ignore = 0, 2 * self.to_ignore + (self.to_ignore < 2)
        tracer.count_gradients = gaps.count_of_gradients()
        tracer.start(sys._getframe(), kind, False, True)
        tracer.on_model = self._on_model

    def stop(self) -> None:
        tracer, self.tracer = self.tracer, None
        if tracer is not None:
            tracer.stop(keep=False)

    def _note_generator(self, frame: FrameType) -> None:
        self.generators[frame.f_code] = weakref.ref(generators.owner_of(frame))

    def _on_model(self, line: Line, called: Call | None) -> None:
        tracer = self.tracer
        if tracer is None or called is None or not self._has_repeated(called, tracer.kinds):
            return
        tracer.stop(keep=True)
        self.tracer, self.to_ignore = None, 0
        try:
            self._watch(Plan(tracer.root, set()), tracer.root, line, called)
        except Exception as error:
            left_out("a loop that has no loader", error)
            self.to_ignore = sys.maxsize
        self.generators.clear()

    def _has_repeated(self, called: Call, kinds: int) -> bool:
        if kinds & BACKWARD:
            return bool(called.kinds & BACKWARD) and called.count >= BACKWARD_PASSES
        if called.count < FORWARD_PASSES:
            return False
        torch = sys.modules.get("torch")
        is_torchs = not locations.is_ours(called.code.co_filename)
        if torch is None or not is_torchs or not torch.is_grad_enabled():
            return True
        return called.count >= MOST_FORWARD_PASSES or now_ns() - self.began_at > PATIENCE_NS

    def _watch(self, plan: Plan, root: Call, line: Line, model: Call) -> None:
        path = _path_to(line, root)
        frames = [frame for frame, _ in path]
        # A function that is called for each sample is no source of batches.
        fitting = [
            each
            for each in plan.sources
            if each.frame in frames and 2 <= each.whole.count <= 2 * model.count
        ]
        loop, at = _innermost_loop(path)
        statement = statements.of_lines(loop.code).get(at.number)
        lines = statement.loop if statement else None
        gaps.known_loops.setdefault(loop.code, set()).add(lines)
        ranked = sorted(fitting, key=lambda each: each.whole.ns, reverse=True)
        timed = next(filter(None, map(self._time, ranked)), None)
        if timed is not None and timed.code.co_flags & _NESTED:
            self.nested[loop.code] = _Nested(timed)
        if timed is None and loop.code not in self.nested:
            label = f"the loop of {calls.name_of(loop.code).rpartition('<locals>.')[2]}"
            label = "the loop" if loop.code.co_name == "<module>" else label
            first = lines.start if lines else at.number
            stage = sources.new_stage(label, f"{loop.code.co_filename}:{first}")
            frame, at = path[-1]
            stage.code_file, self.ticks[frame.code, at.number] = None, stage
            gaps.known_loops.setdefault(frame.code, set())

    def _time(self, source: Source) -> Stages | None:
        code = source.call.code
        if code in calls.stand_ins:
            return None
        inner = [each for line in source.call.lines.values() for each in line.calls.values()]
        if code.co_name == "<genexpr>" and inner:  # what it reads has a name, and lasts longer
            costliest = max(inner, key=lambda each: each.ns)
            is_once = costliest.count == 1 and not calls.is_plumbing(costliest)
            if is_once and (found := self._time(source._replace(call=costliest, caller=code))):
                return found
        generator = self.generators.get(code, lambda: None)()
        functions = swapping.functions_of(code, source.call.namespace)
        by_caller = self.timed.setdefault(code, {})
        if generator is None and not (functions or by_caller):
            return None
        (stages := by_caller.setdefault(source.caller, Stages(code, source.caller))).begin_pass()
        if generator is not None:
            self.patches.on_undo(sources.time_generator(generator, stages))
        for function in functions:
            around = functools.partial(sources.timed, by_caller)
            self.patches.on_undo(swapping.take_over(function, around))
        return stages


def _path_to(line: Line, frame: Call) -> list[tuple[Call, Line]]:
    """The frames from the outermost to the one with `line`, each with its line on the way."""
    for each in frame.lines.values():
        inner = (call for call in each.calls.values() if call.kinds & (FORWARD | BACKWARD))
        path = next(filter(None, (_path_to(line, call) for call in inner)), [])
        if path or each is line:
            return [(frame, each)] * (frame.code is not None) + path
    return []


def _innermost_loop(path: list[tuple[Call, Line]]) -> tuple[Call, Line]:
    """The last frame that has run its line more often than it was called."""
    repeating = [(frame, line) for frame, line in path if line.count > frame.count + 1]
    return (repeating or path)[-1]
