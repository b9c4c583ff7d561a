"""Which statements of a function make the model's input, from the names that they read and set."""

from __future__ import annotations

import ast
import functools
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CodeType

from instrument.base import locations

_COPIES = frozenset({"to", "cuda", "device_put", "to_device", "batch_to_device"})


@dataclass(frozen=True, eq=False)
class Statement:
    """Of a compound one, only the head. An attribute of `self` counts as a name."""

    first: int
    loop: range | None  # the lines of the innermost loop that it is in
    reads: set[str]
    passes: set[str]  # the names that it reads other than to call them
    sets: set[str]
    changes: set[str]  # as in `batch["x"] = ...` or `batch.append(...)`
    calls: set[str]
    makes_arguments: bool  # one of its calls gets more than names

    @property
    def copies(self) -> bool:
        return not _COPIES.isdisjoint(self.calls)


def of_lines(code: CodeType) -> dict[int, Statement]:
    """Empty if the source cannot be read."""
    return _of_lines(code, code.co_filename)  # equal code may come from two files


@functools.lru_cache(maxsize=256)
def _of_lines(code: CodeType, file: str) -> dict[int, Statement]:
    lines, first = locations.lines_of(file), 1
    if code.co_name != "<module>":
        last = max((line or 0 for *_, line in code.co_lines()), default=0)
        first, lines = code.co_firstlineno, lines[code.co_firstlineno - 1 :]
        lines = lines[: _end_of_block(lines, last - first + 1)]
    is_indented = bool(lines) and lines[0][:1] in " \t"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the program has had them already
            body = ast.parse("if 1:\n" * is_indented + "".join(lines)).body
    except (SyntaxError, ValueError):
        return {}
    for _ in range(is_indented + (code.co_name != "<module>")):
        body = getattr(body[0], "body", []) if body else []
    found: dict[int, Statement] = {}
    for statement, its_lines in _within(body, first - 1 - is_indented, None):
        before = found.get(statement.first)
        if before is not None and before.first == statement.first:
            statement = _on_one_line(before, statement)
        found |= dict.fromkeys(its_lines, statement)
    return found


def _on_one_line(before: Statement, after: Statement) -> Statement:
    """As in `for batch in batches: step(batch)`."""
    return Statement(
        after.first,
        after.loop,
        before.reads | after.reads - before.sets,
        before.passes | after.passes - before.sets,
        before.sets | after.sets,
        before.changes | after.changes,
        before.calls | after.calls,
        before.makes_arguments or after.makes_arguments or bool(before.sets & after.passes),
    )


def _end_of_block(lines: list[str], at_least: int) -> int:
    """A function's last lines may have no code of their own, as a closing bracket has none."""
    depth = len(lines[0]) - len(lines[0].lstrip()) if lines else 0
    for at in range(at_least, len(lines)):
        if lines[at].strip() and len(lines[at]) - len(lines[at].lstrip()) <= depth:
            return at
    return len(lines)


def _within(
    body: list[ast.stmt], offset: int, loop: range | None
) -> Iterator[tuple[Statement, range]]:
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            continue
        lines = range(node.lineno + offset, (node.end_lineno or node.lineno) + offset + 1)
        inner = lines if isinstance(node, ast.For | ast.While) else loop
        blocks = (ast.stmt, ast.ExceptHandler, ast.match_case)
        head = [each for each in ast.iter_child_nodes(node) if not isinstance(each, blocks)]
        yield _statement(node, head, lines.start, inner), lines
        for child in ast.iter_child_nodes(node):
            if isinstance(child, blocks):
                yield from _within(
                    [child] if isinstance(child, ast.stmt) else child.body, offset, inner
                )


def _statement(node: ast.stmt, head: list[ast.AST], first: int, loop: range | None) -> Statement:
    parts = [each for root in head for each in ast.walk(root)]
    callees = [each.func for each in parts if isinstance(each, ast.Call)]
    called = {id(_base(each)) for each in callees}
    reads, passes, sets, changes = set[str](), set[str](), set[str](), set[str]()
    for each in parts:
        is_stored = isinstance(getattr(each, "ctx", None), ast.Store)
        if (name := _name(each)) is None:
            changes.update(filter(None, [is_stored and _name(_base(each))]))  # type: ignore[list-item]
            continue
        if is_stored:
            sets.add(name)
        if not is_stored or isinstance(node, ast.AugAssign):
            reads.add(name)
            passes.update([name] * (id(each) not in called))
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        changes.update(filter(None, [_name(_base(node.value.func))]))
    calls = {getattr(each, "attr", None) or getattr(each, "id", "") for each in callees}
    arguments = (
        inner
        for each in parts
        if isinstance(each, ast.Call)
        for argument in (*each.args, *each.keywords)
        for inner in ast.walk(argument)
    )
    makes_arguments = any(isinstance(each, ast.Call | ast.Subscript) for each in arguments)
    return Statement(first, loop, reads, passes, sets, changes, calls, makes_arguments)


def _name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return None if node.id == "self" else node.id
    if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self":
        return f"self.{node.attr}"
    return None


def _base(node: ast.AST) -> ast.AST:
    while isinstance(node, ast.Attribute | ast.Subscript) and _name(node) is None:
        node = node.value
    return node


def roles(ran: Iterable[Statement], models: set[Statement]) -> dict[Statement, str]:
    """ "data" for those that feed a model, and "forward" for those between two of its parts."""
    order = sorted(set(ran), key=lambda each: each.first)
    local = {name for each in order for name in each.sets}
    from_model: set[str] = set()
    derived = set()
    for each in order:
        if each in models or each.reads & from_model:
            derived.add(each)
            from_model |= each.sets
        else:
            from_model -= each.sets
    found: dict[Statement, str] = {}
    wanted: set[str] = set()
    for is_next_step in (False, True):  # a loop may load its next batch at the end of a step
        for each in reversed(order):
            if each in models:
                wanted = wanted - each.sets | each.passes
            elif wanted & (each.sets | each.changes & local) and (each.loop or not is_next_step):
                # What is set before the loop is set again within it.
                is_within = all(each.first in (model.loop or [each.first]) for model in models)
                wanted = (wanted - each.sets if is_within else wanted) | each.reads
                if each not in derived or (is_next_step and each.calls & {"next", "send"}):
                    found.setdefault(each, "data")
                elif not is_next_step:
                    found[each] = "forward"
    return found
