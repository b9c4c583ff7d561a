"""The walk over a pipeline that gives each pipe's stage its place. It never touches data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from datapipes.core import as_datasets
from datapipes.core.pipe import Pipe, PipeStage, stage_of
from instrument.base import locations
from instrument.writing import lines

_built_in: set[type] = set()  # asked for at every pass


def sources_first(
    roots: Iterable[Pipe], enter: Callable[[Pipe], bool] = lambda pipe: True
) -> Iterator[tuple[Pipe, list[Pipe]]]:
    """Each pipe once, with its inputs, after them. No recursion: chains may be very long."""
    seen: set[int] = set()
    pending: list[tuple[Pipe, list[Pipe] | None]] = [(root, None) for root in roots]
    pending.reverse()
    while pending:
        pipe, inputs = pending.pop()
        if inputs is not None:
            yield pipe, inputs
        elif id(pipe) not in seen and enter(pipe):
            seen.add(id(pipe))
            inputs = list(pipe._stage_inputs())
            pending.append((pipe, inputs))
            pending += [(each, None) for each in reversed(inputs)]


def readers_of(pipe: Pipe, root: Pipe) -> list[Pipe]:
    """The pipes of `root`'s pipeline that come after `pipe`, nearest first."""
    reached, found = {id(pipe)}, []
    for each, inputs in sources_first([root]):
        if not reached.isdisjoint(map(id, inputs)):
            reached.add(id(each))
            found.append(each)
    return found


def streams_of(pipe: Pipe) -> list[Pipe]:
    """The inputs that it iterates, without the tables in which it looks items up."""
    return [each for each in pipe._stage_inputs() if not each._is_indexed]


def registered(pipe: Pipe) -> PipeStage:
    """The pipe's stage, after registering it and all before it if this is its first use."""
    stage = stage_of(pipe)
    if stage.key is None:
        alike: Counter[tuple[str, ...]] = Counter()
        names: Counter[str] = Counter()
        for each, inputs in list(sources_first([pipe], lambda each: stage_of(each).key is None)):
            _register(each, inputs, alike, names)
    elif lines.wanted and not stage.functions:  # they are not pickled
        stage.functions = tuple(_functions(pipe))
    return stage


def own_methods(pipe: Pipe) -> list[Callable[..., Any]]:
    """The methods that do the pipe's work, where they are the user's."""
    if (kind := type(pipe)) in _built_in:
        return []
    methods = [
        vars(base)[name]
        for base in kind.__mro__
        for name in ("__next__", "__iter__", "__getitem__")
        if name in vars(base) and not as_datasets.is_placeholder(vars(base)[name])
    ]
    methods = [method for method in methods if locations.source_of(method)]
    if not methods and kind.__module__.startswith("datapipes."):
        _built_in.add(kind)
    return methods


def users_function(pipe: Pipe) -> Callable[..., Any] | None:
    """The function that the pipe was given."""
    return vars(pipe._junction() or pipe).get((pipe._junction() or pipe)._function_attribute or "")


def _functions(pipe: Pipe) -> list[Callable[..., Any]]:
    function = vars(pipe).get(type(pipe)._function_attribute or "")
    return own_methods(pipe) if function is None else [function, *own_methods(pipe)]


def _register(
    pipe: Pipe, inputs: list[Pipe], alike: Counter[tuple[str, ...]], names: Counter[str]
) -> None:
    kind, stage = type(pipe), stage_of(pipe)
    function = vars(pipe).get(kind._function_attribute or "")
    label = kind.__name__
    functions = _functions(pipe)
    if function is not None and locations.is_users(function):
        label = f"{label}({locations.name_of(function)})"
    # An input that is not registered by now leads back to this pipe.
    stages = [stage_of(each) for each in inputs if stage_of(each).key is not None]
    traits = pipe._stage_traits()
    likeness = (stage.given_name or label, str(traits), *(each.shape for each in stages))
    traits["variant"] = (traits.get("variant"), alike[likeness])
    alike[likeness] += 1

    # A subclass may yield something else than the pipe that it extends.
    stage.keeps_keys = kind._keeps_keys and not own_methods(pipe)
    stage.functions = tuple(functions)
    source = next(filter(None, map(locations.source_of, functions)), None)
    chained = any("prefetch" in vars(base) for base in kind.__mro__)  # hasattr would import it
    if kind._is_indexed:
        traits["role"] = "lookup"
    stage.register(label, stages, source=source, chained=chained, is_pipe=True, **traits)
    names[stage.label] += 1
    if names[stage.label] > 1:
        stage.name += f"#{names[stage.label]}"
