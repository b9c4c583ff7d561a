"""The time between a stage's calls, traced in as many steps as a small budget allows."""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Callable
from types import CodeType, FrameType

from _native.lines.steps import Kind, StepTracer
from _native.stages import running, tallies
from _native.system.clock import now_ns
from instrument.adapters.loop import calls, devices
from instrument.adapters.loop.calls import BACKWARD, FORWARD, LOADS, MODEL, OPTIMIZER
from instrument.adapters.loop.plans import Part, Plan, Where
from instrument.base import locations
from instrument.reading.tallies import LINE, STEP, TRAINS
from instrument.stage import Stage

WARM_UP_GAPS = 2  # a model's first steps are unlike the others, and so is tracing's first look
FEWEST_GAPS = 6
# Tracing may cost this share of the loop's time, and at first more, for short runs' sake.
SHARE, FIRST_SHARE, FIRST_NS = 0.001, 0.05, 10_000_000
AROUND_A_GAP_NS = 15_000  # the core's slow path, and the looks that begin and end one
INSIDE_EVERY = 4  # gaps, one times the lines within the parts
STORE_EVERY_NS = 50_000_000
NOTABLE, LEAST_NS = 0.01, 20_000  # of a gap, for a line or a part to be stored by itself

# The frames whose loop reads a stage and runs a model, with that loop's lines if they are known.
known_loops: dict[CodeType, set[range | None]] = {}


def count_of_gradients() -> Callable[[], int] | None:
    """It goes up with each operation that autograd records on this thread."""
    autograd = getattr(sys.modules.get("torch._C"), "_autograd", None)
    return getattr(autograd, "_get_sequence_nr", None)


class Sampler:
    """Chooses the gaps of one stage and thread to trace, and stores what they show."""

    def __init__(self, stage: Stage) -> None:
        self.stage, self.tracer = weakref.ref(stage), StepTracer(calls.classify)
        self.wrappers: set[CodeType] = set()
        self.outermost: CodeType | None = None
        self.plan, self.planned_at = Plan(self.tracer.root, self.wrappers), -1
        self.parts: dict[Part, Stage] = {}
        self.began_at = self.stored_at = now_ns()
        self.begun = self.ended = self.spent_ns = 0
        self.looks_inside = self.has_model = False
        self.end_check: Callable[[], None] | None = None
        self.unstored = Counter[str]()

    def is_due(self) -> bool:
        elapsed = now_ns() - self.began_at
        allowed = SHARE * elapsed + min(FIRST_SHARE * elapsed, FIRST_NS)
        return self.begun < FEWEST_GAPS or self.spent_ns < allowed

    def note_wrappers(self, caller: FrameType) -> None:
        found = calls.wrappers_around(caller)
        self.outermost = found[0] if found else None
        if not self.wrappers.issuperset(found):
            self.wrappers.update(found)
            self.planned_at = -1

    def begin(self, stage: Stage, takes_over: bool) -> None:
        began, tracer = now_ns(), self.tracer
        self.begun += 1
        self.looks_inside = bool(self.parts) and self.begun % INSIDE_EVERY == 0
        if self.looks_inside:
            self.store(stage)
        tracer.count_gradients = count_of_gradients() if self.ended < WARM_UP_GAPS else None
        self.end_check = devices.begin_check(stage, devices.AROUND) if self.parts else None
        tracer.on_model = self.end_check and self._reached_the_model
        tracer.awaited = None if self.has_model else self.outermost
        self.spent_ns += now_ns() - began + AROUND_A_GAP_NS
        tracer.start(sys._getframe(), LOADS, self.looks_inside, takes_over)

    def _reached_the_model(self, *_: object) -> None:
        end, self.end_check, self.tracer.on_model = self.end_check, None, None
        if end is not None:
            end()

    def end(self, counts: bool) -> None:
        """A gap `counts` if it ends in the loop's next wait. Otherwise the loop was left."""
        tracer, stage = self.tracer, self.stage()
        tracer.check(sys._getframe())
        if counts:
            tracer.note_loader()
        is_whole = tracer.stop(keep=counts and self.ended >= WARM_UP_GAPS)
        began, tracer.on_model = now_ns(), None
        self.spent_ns += tracer.cost_ns
        self.unstored["overhead_ns"] += tracer.cost_ns + AROUND_A_GAP_NS
        if not (is_whole and counts) or stage is None:
            return
        self.ended += 1
        self.has_model |= bool(tracer.kinds & MODEL)
        trains = bool(tracer.kinds & (BACKWARD | OPTIMIZER))
        self.unstored["trains" if trains else "infers"] += trains or bool(tracer.kinds & FORWARD)
        if self.ended > WARM_UP_GAPS and not self.looks_inside:
            self.unstored.update(gaps=1, gaps_ns=tracer.gap_ns)
        if (
            self.looks_inside
            or self.ended <= 4 * FEWEST_GAPS
            or began - self.stored_at > STORE_EVERY_NS
        ):
            self.store(stage, self.looks_inside)
        cost = now_ns() - began
        self.unstored["overhead_ns"] += cost
        self.spent_ns += cost if self.ended > WARM_UP_GAPS else 0  # the source is read only once

    def make_plan(self) -> None:
        if self.planned_at != self.tracer.changes:
            self.plan, self.planned_at = Plan(self.tracer.root, self.wrappers), self.tracer.changes
            for code, lines in self.plan.loops:
                known_loops.setdefault(code, set()).add(lines)

    def store(self, stage: Stage, lines_only: bool = False) -> None:
        self.make_plan()
        sums, self.unstored, self.stored_at = self.unstored, Counter(), now_ns()
        if any(seen := [sums.pop("trains", 0), sums.pop("infers", 0)]):
            tallies.add(stage, TRAINS, seen)
        running.add(stage, **sums)
        if lines_only:
            self._store_lines()
        elif sums["gaps"]:
            self._store_shares(stage, sums["gaps"], sums["gaps_ns"])
        for each in self.tracer.timed:
            each.ns = each.slowed_ns = 0
        self.tracer.timed.clear()

    def _store_shares(self, stage: Stage, gaps: int, whole_ns: int) -> None:
        plan, least = self.plan, max(NOTABLE * whole_ns, LEAST_NS * gaps)
        own, parts, slowed = Counter[tuple[str, Where]](), Counter[Part](), Counter[Part]()
        places: dict[Part, Where] = {}
        for each in self.tracer.timed:
            if (step := plan.steps.get(each)) is not None:
                own[step] += each.ns
            if (found := plan.parts.get(each)) is not None:
                part, places[found[0]] = found
                parts[part] += each.ns
                slowed[part] += each.slowed_ns
        for part, ns in parts.items():
            is_users = part.kind == "wrapper" and locations.is_the_programs(part.source)
            if part not in self.parts and (is_users or ns > least):
                self.parts[part] = stage.register_part(part.kind, part.label, part.source)
            if part not in self.parts:
                own["other", places[part]] += ns * (not part.ran)
                continue
            for call in plan.insides.get(part, ()):
                call.is_wanted = True
            running.add(
                self.parts[part],
                gaps=gaps,
                gaps_ns=whole_ns,
                wrapper_ns=ns,
                tracing_ns=slowed[part],
                gaps_with_training=gaps * bool(part.ran & (BACKWARD | Kind.GAVE_A_NUMBER)),
                gaps_with_a_module=gaps * bool(part.ran & FORWARD),
            )
        rest = Counter[str]()
        for (kind, (file, line)), ns in own.items():
            if ns > least:
                text = locations.source_line(file, line)
                tallies.add(stage, f"{STEP}{kind}:{line}:{file}", [ns], text)
            else:
                rest[kind] += ns
        for kind, ns in rest.items():
            tallies.add(stage, f"{STEP}{kind}:0:", [ns])

    def _store_lines(self) -> None:
        lines = Counter[tuple[Part, Where]]()
        for each in self.tracer.timed:
            if (found := self.plan.lines.get(each)) is not None and found[0] in self.parts:
                lines[found] += max(0, each.ns - each.slowed_ns)
        for part in {part for part, _ in lines}:
            running.add(self.parts[part], traced_calls=1)
        for (part, (file, line)), ns in lines.items():
            running.add(self.parts[part], traced_ns=ns)
            if ns > LEAST_NS:
                text = locations.source_line(file, line)
                tallies.add(self.parts[part], f"{LINE}{line}::{file}", [ns, 0], text)
