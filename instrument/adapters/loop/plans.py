"""Says for each line and call in a `StepTracer`'s tree what its time is spent on."""

from __future__ import annotations

from types import CodeType
from typing import NamedTuple

from _native.lines.steps import Call, Kind, Line, Timed
from instrument.adapters.loop import calls, devices, statements
from instrument.adapters.loop.calls import BACKWARD, COLLECTIVE, FORWARD, LOADS, MODEL, WORK
from instrument.adapters.loop.statements import Statement
from instrument.base import locations

Where = tuple[str, int]  # a file and a line


class Part(NamedTuple):
    """Code between the loader and the model."""

    kind: str  # "wrapper" if it reads the loader, or else "preparing"
    label: str
    source: str
    ran: int = 0  # a wrapper's kinds


class Source(NamedTuple):
    """A function that gives data to a frame with a model."""

    call: Call
    caller: CodeType
    whole: Call  # with its decorators
    frame: Call


class Plan:
    def __init__(self, root: Call, wrappers: set[CodeType]) -> None:
        self.wrappers = wrappers
        self.steps: dict[Timed, tuple[str, Where]] = {}  # the loop's own time, by kind
        self.parts: dict[Timed, tuple[Part, Where]] = {}
        self.lines: dict[Timed, tuple[Part, Where]] = {}  # within the parts
        self.insides: dict[Part, list[Call]] = {}  # to be entered for those lines
        self.sources: list[Source] = []
        self.loops: list[tuple[CodeType, range | None]] = []  # that read a stage
        for call in _calls_in(root):
            self._walk(call)

    def _walk(self, frame: Call) -> None:
        code, by_line = frame.code, statements.of_lines(frame.code) if frame.kinds & MODEL else {}
        ran = {line: by_line.get(number) for number, line in frame.lines.items()}
        models = {each for line, each in ran.items() if each and line.kinds & MODEL}
        roles = statements.roles(filter(None, ran.values()), models)
        in_optimizer = str(frame.namespace.get("__name__")).startswith("torch.optim")
        for line, statement in ran.items():
            where = code.co_filename, statement.first if statement else line.number
            together = [each for each in ran if statement and ran[each] is statement] or [line]
            kinds = 0
            for each in together:
                kinds |= each.kinds
            role = _kind(kinds) or self._role(frame, kinds, statement, roles)
            role = "optimizer" if in_optimizer else role
            if kinds & LOADS and frame.kinds & MODEL and not kinds & WORK:
                loop = statement.loop if statement else None
                if loop or not any(each.loop for each in models):  # or it only came before a loop
                    self.loops.append((code, loop))
            self._spend(line, role, where)
            has_arguments = kinds & FORWARD and (statement is None or statement.makes_arguments)
            before_model = _before_model(frame, together) if has_arguments else ()
            for call in line.calls.values():
                is_argument = call.ran_at in before_model and not in_optimizer
                self._add_call(frame, call, "data" if is_argument else role, role, where)

    def _role(
        self, frame: Call, kinds: int, statement: Statement | None, roles: dict[Statement, str]
    ) -> str:
        role = "data" if kinds & LOADS and frame.kinds & MODEL else "other"
        if statement is None:
            return role
        if "zero_grad" in statement.calls:
            return "optimizer"
        role = roles.get(statement, role)
        return "copy" if role == "data" and statement.copies and devices.in_use() else role

    def _spend(self, timed: Timed, role: str, where: Where) -> None:
        if role == "data":
            part = Part("preparing", f"line {where[1]}", "{}:{}".format(*where))
            self.parts[timed] = self.lines[timed] = part, where
        else:
            self.steps[timed] = role, where

    def _add_call(self, frame: Call, call: Call, role: str, of_line: str, where: Where) -> None:
        is_ours = calls.is_ours(call.code)
        if is_ours and not call.kinds & WORK:
            if not call.kinds & LOADS:
                self.steps[call] = "other", where
        elif call.code in self.wrappers and call.kinds & LOADS and not _is_a_librarys_loop(call):
            self._add_reader(call, _part("wrapper", call), where)
            if call.kinds & (WORK | Kind.GAVE_A_NUMBER):  # it may be the loop itself
                self._walk(call)
        elif call.kinds & LOADS and not call.kinds & WORK and frame.kinds & MODEL:
            self._add_reader(call, _part("preparing", call), where)
        elif call.kinds and call.enters:
            self._walk(call)
        elif call.kinds & WORK:
            self.steps[call] = _kind(call.kinds), where
        elif call.is_leaf:
            self._spend(call, of_line, where)
        elif role == "data":
            self._add_function(frame, call, where)
        else:
            self.steps[call] = role, where

    def _add_function(self, frame: Call, whole: Call, where: Where) -> None:
        *outer, call = chain = calls.undecorated(whole)
        if calls.is_plumbing(call) or call.code.co_name.endswith("comp>"):
            self._spend(whole, "data", where)
            return
        part = _part("preparing", call)
        self.parts[whole] = part, where
        self.insides.setdefault(part, []).extend(chain)
        self.sources.append(Source(call, (outer[-1] if outer else frame).code, whole, frame))
        for line in call.lines.values():
            inside = part, (call.code.co_filename, line.number)
            self.lines |= dict.fromkeys([line, *line.calls.values()], inside)

    def _add_reader(self, frame: Call, part: Part, where: Where) -> None:
        """A frame on the way to the loader, in which every line is timed."""
        for line in frame.lines.values():
            here = frame.code.co_filename, line.number
            self.parts[line], self.lines[line] = (part, where), (part, here)
            for call in line.calls.values():
                if not call.kinds & LOADS or (call.kinds & WORK and call.is_leaf):
                    self.parts[call], self.lines[call] = (part, where), (part, here)
                elif not calls.is_ours(call.code):
                    is_wrapper = call.code in self.wrappers
                    self._add_reader(call, _part("wrapper", call) if is_wrapper else part, where)


def _is_a_librarys_loop(call: Call) -> bool:
    return bool(call.kinds & WORK) and not locations.is_the_programs(call.code.co_filename)


def _calls_in(frame: Call) -> list[Call]:
    return [call for line in frame.lines.values() for call in line.calls.values()]


def _part(kind: str, call: Call) -> Part:
    ran = call.kinds & (WORK | Kind.GAVE_A_NUMBER)
    return Part(kind, *locations.name_and_source(call.code), int(ran))


def _kind(kinds: int) -> str:
    for kind, name in (FORWARD, "forward"), (BACKWARD, "backward"), (COLLECTIVE, "collective"):
        if kinds & kind:
            return name
    return "optimizer" if kinds & WORK else ""


def _before_model(frame: Call, lines: list[Line]) -> range:
    """From the last start of a statement to its model. What it called then made the arguments."""
    models = [call for line in lines for call in line.calls.values() if call.kinds & FORWARD]
    at = max([each.model_at for each in lines] + [each.ran_at for each in models])
    others = [line.ran_at for line in frame.lines.values() if line not in lines]
    return range(max(each for each in (0, frame.ran_at, *others) if each <= at), at)
