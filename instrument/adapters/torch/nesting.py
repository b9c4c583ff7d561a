"""Writes torch's operators to a profile, each under the span or operator that ran it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from _native.recording import recorder
from _native.recording.sites import record_finished
from instrument.reading.runs import capture_session
from instrument.writing import registry
from instrument.writing.session import Session

if TYPE_CHECKING:
    from instrument.adapters.torch.operators import Operator


@dataclass
class _Node:
    """A span of ours, or an operator."""

    start: int
    end: int
    id: int = 0
    step: int = -1
    operator: Operator | None = None
    parent: _Node | None = None
    children_ns: int = 0
    children: int = 0


def write(session: Session, operators: list[Operator]) -> None:
    if not operators:
        return
    threads: dict[int, list[_Node]] = defaultdict(list)
    for operator in operators:
        threads[operator.tid].append(_Node(operator.start, operator.end, operator=operator))
    if session.options.mode == "trace":
        for span in _our_spans(session, min(each.start for each in operators), list(threads)):
            start, step = span["start_ns"], -1 if span["step"] is None else span["step"]
            node = _Node(start, start + span["duration_ns"], span["span_id"], step)
            threads[span["tid"]].append(node)
    for nodes in threads.values():
        _nest(nodes)
        _record(session, _without_overloads(nodes))


def _our_spans(session: Session, since: int, tids: list[int]) -> Iterator[dict[str, Any]]:
    """Those that held one of these threads from start to end, and so ran what it ran meanwhile."""
    import pyarrow as pa
    from pyarrow.compute import field

    is_open = field("outcome") == "open"  # such a span has no kind yet
    is_running = (field("scope") == "datapipe") | (field("span_id") == recorder.current_span_id())
    wanted = (
        (field("pid") == session.pid)
        & field("tid").isin(tids)
        & (field("scope") != "torch")
        & (field("start_ns") + field("duration_ns") >= since)
        & ((is_open & is_running) | (~is_open & (field("kind") == "call")))
    )
    columns = ["span_id", "tid", "start_ns", "duration_ns", "step"]
    capture = capture_session(session)
    for source in capture.sources:  # with the journal's own ids, which go back into it as parents
        for batch in source.batches(capture.catalog):
            yield from pa.table(batch).filter(wanted).select(columns).to_pylist()


def _nest(nodes: list[_Node]) -> None:
    """Sort one thread's nodes, parents first, and link them."""
    nodes.sort(key=lambda node: (node.start, -node.end))
    stack: list[_Node] = []
    for node in nodes:
        # By the middle, as the two clocks may disagree a little at the edges.
        while stack and stack[-1].end <= (node.start + node.end) // 2:
            stack.pop()
        node.parent = stack[-1] if stack else None
        if node.operator is None or node.operator.nests:
            if node.parent is not None:
                node.parent.children_ns += node.end - node.start
                node.parent.children += 1
            stack.append(node)


def _without_overloads(nodes: list[_Node]) -> list[_Node]:
    """An operator that only calls its namesake is one call, as `sum()` and its overload are."""
    kept: list[_Node] = []
    merged: dict[int, _Node] = {}
    for node in nodes:
        parent = node.parent = merged.get(id(node.parent), node.parent)
        if parent is not None and parent.children == 1 and _are_namesakes(parent, node):
            parent.children, parent.children_ns = node.children, node.children_ns
            merged[id(node)] = parent
        else:
            kept.append(node)
    return kept


def _are_namesakes(parent: _Node, child: _Node) -> bool:
    outer, inner = parent.operator, child.operator
    return outer is not None and inner is not None and inner.nests and outer.name == inner.name


def _record(session: Session, nodes: list[_Node]) -> None:
    journal = registry.journal_of([session])
    for node in nodes:
        if (operator := node.operator) is None:
            continue
        parent, duration = node.parent or _Node(0, 0), node.end - node.start
        notes: dict[str, Any] = {"device_ns": operator.device_ns} if operator.device_ns else {}
        if session.options.record_shapes:
            notes["input_shapes"] = operator.shapes
        node.step = parent.step
        node.id = record_finished(
            journal,
            "torch",
            operator.name,
            node.start,
            duration,
            max(0, duration - node.children_ns),
            parent=parent.id,
            tid=operator.tid,
            thread_name=operator.thread_name,
            step=node.step,
            notes=notes,
        )
