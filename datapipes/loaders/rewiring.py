"""torch's and torchdata's functions for looking at a pipeline's graph and changing it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import Any, TypeVar

from datapipes.core.graph import sources_first
from datapipes.core.pipe import Pipe, is_pipe, stage_of
from datapipes.epoch.shares import tell_share

P = TypeVar("P", bound=Pipe)
DataPipe = Pipe
DataPipeGraph = dict[int, tuple[Any, "DataPipeGraph"]]

__all__ = [
    *("DataPipe", "DataPipeGraph", "apply_random_seed", "apply_sharding", "apply_shuffle_settings"),
    *("find_dps", "get_all_graph_pipes", "list_dps", "remove_dp", "replace_dp", "traverse_dps"),
]


def traverse_dps(datapipe: Pipe) -> DataPipeGraph:
    """`{id(pipe): (pipe, the same for its inputs)}`.

    >>> from datapipes import IterableWrapper
    >>> source = IterableWrapper("ab")
    >>> graph = traverse_dps(pipe := source.map(str.upper).batch(2))
    >>> [type(each).__name__ for each in list_dps(graph)]
    ['Batcher', 'Mapper', 'IterableWrapper']
    >>> _ = replace_dp(graph, source, IterableWrapper("cd"))
    >>> list(pipe)
    [['C', 'D']]
    """
    if not is_pipe(datapipe):
        raise RuntimeError(f"datapipe must be a pipe, not {type(datapipe).__name__}")
    nodes: DataPipeGraph = {}
    for pipe, inputs in sources_first([datapipe]):
        nodes[id(pipe)] = pipe, {id(each): nodes[id(each)] for each in inputs if id(each) in nodes}
    return {id(datapipe): nodes[id(datapipe)]}


def _walk(graph: DataPipeGraph, by_depth: bool, seen: set[int]) -> list[Any]:
    found, pending = [], deque(graph.values())
    while pending:
        pipe, inputs = pending.popleft()
        if id(pipe) not in seen:
            seen.add(id(pipe))
            found.append(pipe)
            if by_depth:
                pending.extendleft(reversed(inputs.values()))
            else:
                pending.extend(inputs.values())
    return found


def get_all_graph_pipes(graph: DataPipeGraph) -> list[Any]:
    """Each pipe once, depth first."""
    return _walk(graph, True, set())


def find_dps(graph: DataPipeGraph, dp_type: type[P]) -> list[P]:
    """The pipes of exactly that class."""
    return [pipe for pipe in get_all_graph_pipes(graph) if type(pipe) is dp_type]


def list_dps(graph: DataPipeGraph, exclude_dps: Pipe | Iterable[Pipe] | None = None) -> list[Any]:
    """Each pipe once, nearest first, without `exclude_dps` and what is before them."""
    excluded: Any = [exclude_dps] if is_pipe(exclude_dps) else exclude_dps or ()
    return _walk(graph, False, {id(pipe) for pipe, _ in sources_first(excluded)})


def replace_dp(graph: DataPipeGraph, old_datapipe: Pipe, new_datapipe: Pipe) -> DataPipeGraph:
    """Changes the pipes that read `old_datapipe` in place, and gives the new graph."""
    [(last, _)] = graph.values()
    if last is old_datapipe:
        return traverse_dps(new_datapipe)
    kept = {id(pipe) for pipe, _ in sources_first([new_datapipe])}  # it may be built on the old one
    for pipe in get_all_graph_pipes(graph):
        if id(pipe) not in kept:
            attributes = vars(pipe._junction() or pipe)
            for name, value in list(attributes.items()):
                attributes[name] = _replaced(value, old_datapipe, new_datapipe)
            vars(pipe)["_stage"] = stage_of(pipe).unregistered()
    return traverse_dps(last)


def _replaced(value: Any, old: Pipe, new: Pipe) -> Any:
    if type(value) is dict and any(each is old for each in (*value, *value.values())):
        return {_replaced(key, old, new): _replaced(each, old, new) for key, each in value.items()}
    if type(value) in (list, tuple) and any(each is old for each in value):
        return type(value)(_replaced(each, old, new) for each in value)
    return new if value is old else value


def remove_dp(graph: DataPipeGraph, datapipe: Pipe) -> DataPipeGraph:
    """Puts the one input of `datapipe` in its place."""
    inputs = list({id(each): each for each in datapipe._stage_inputs()}.values())
    if len(inputs) != 1:
        what = "has several inputs" if inputs else "is a source"
        raise RuntimeError(f"{type(datapipe).__name__} {what}, and so cannot be removed")
    return replace_dp(graph, datapipe, inputs[0])


def apply_sharding(
    datapipe: P, num_of_instances: int, instance_id: int, sharding_group: Any = None
) -> P:
    """Calls `apply_sharding` on every pipe that has it. Two on one path are an error."""
    sharding = [pipe for pipe, _ in sources_first([datapipe]) if hasattr(pipe, "apply_sharding")]
    for pipe in sharding:
        if any(hasattr(each, "apply_sharding") for each, _ in sources_first(pipe._stage_inputs())):
            raise RuntimeError("this pipeline would be sharded twice, which loses samples")
    for pipe in sharding:
        tell_share(pipe, num_of_instances, instance_id, sharding_group)
    return datapipe


def apply_shuffle_settings(datapipe: Any, shuffle: bool | None = None) -> Any:
    """Switches every shuffle on or off. With True and none to switch, it adds one at the end."""
    pipes = get_all_graph_pipes(traverse_dps(datapipe))
    found = [pipe for pipe in pipes if hasattr(pipe, "set_shuffle") and hasattr(pipe, "set_seed")]
    for pipe in found if shuffle is not None else ():
        pipe.set_shuffle(shuffle)
    return datapipe.shuffle() if shuffle and not found else datapipe


def apply_random_seed(datapipe: P, rng: Any) -> P:
    """Gives each pipe with a `set_seed` a seed from the `torch.Generator`."""
    import torch

    for pipe in get_all_graph_pipes(traverse_dps(datapipe)):
        if hasattr(pipe, "set_seed"):
            pipe.set_seed(int(torch.empty((), dtype=torch.int64).random_(generator=rng)))
    return datapipe
