"""The stage graph on a grid: sources to the left, loops to the right."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field


@dataclass
class Layout:
    cells: dict[str, tuple[int, int]] = field(default_factory=dict)  # column and row
    edges: list[tuple[str, str, bool]] = field(default_factory=list)  # from, to, and is it direct
    columns: int = 0
    rows: int = 0


def lay_out(inputs: Mapping[str, Sequence[str]], shown: Collection[str]) -> Layout:
    """A node shares its row with its first input. An edge passes over the nodes not `shown`.

    >>> layout = lay_out({"zip": ["map", "b"], "map": ["a"], "a": [], "b": []}, ["zip", "a", "b"])
    >>> layout.cells
    {'zip': (1, 0), 'a': (0, 0), 'b': (0, 1)}
    >>> layout.edges
    [('a', 'zip', False), ('b', 'zip', True)]
    """
    layout = Layout()
    sources = {node: _nearest_shown(node, inputs, shown) for node in inputs if node in shown}
    consumed = {source for each in sources.values() for source in each}
    rows: dict[str, int] = {}
    finished: list[str] = []

    def visit(node: str, row: int | None) -> None:
        if row is None:
            row, layout.rows = layout.rows, layout.rows + 1
        rows[node] = row
        for source in sources[node]:
            layout.edges.append((source, node, source in inputs[node]))
            if source not in rows:
                visit(source, row)
                row = None
        finished.append(node)

    for node in sorted(sources, key=consumed.__contains__):  # a cycle has no outermost node
        if node not in rows:
            visit(node, None)

    depths: dict[str, int] = {}
    for node in reversed(finished):
        depths[node] = 1 + max(
            (depth for other, depth in depths.items() if node in sources[other]), default=0
        )
    layout.columns = max(depths.values(), default=0)
    layout.cells = {node: (layout.columns - depths[node], row) for node, row in rows.items()}
    return layout


def _nearest_shown(
    node: str, inputs: Mapping[str, Sequence[str]], shown: Collection[str]
) -> list[str]:
    found, seen, pending = [], {node}, list(reversed(inputs[node]))
    while pending:
        if (source := pending.pop()) not in seen:
            seen.add(source)
            if source in shown:
                found.append(source)
            else:
                pending += reversed(inputs.get(source, ()))
    return found
