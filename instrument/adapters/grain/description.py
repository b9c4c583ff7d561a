"""What each of grain's datasets and iterators is: its name, its function and its queue."""

from __future__ import annotations

import re
import sys
from types import CodeType, MethodType, ModuleType
from typing import Any

from instrument.adapters import stages
from instrument.adapters.patches import MissingHook
from instrument.base import locations

_LOADER = "grain._src.python.data_loader"
_NAMELESS = "<dynamic-code>"  # as cloudpickle has it
_NAMES = {
    "mixed": "mix",
    "prefetch": "to_iter_dataset",
    "data_loader_state": "grain.DataLoader",
}
_FUNCTIONS = ("_map_fn", "_filter_fn", "_batch_fn", "_flat_map", "_transform", "_operation")
_METHODS = ("map", "random_map", "np_random_map", "map_with_index", "filter", "flat_map")
_ONE_TO_ONE = {
    *("map", "random_map", "map_with_index", "filter", "shuffle", "slice", "reindex", "repeat"),
    *("mix", "concatenate", "limit", "source", "sampler", "to_iter_dataset", "grain.DataLoader"),
}
_BOOKKEEPING = {"shuffle", "slice", "repeat", "concatenate", "range", "limit"}
_MOST_INPUTS = 8  # of more, those that are alike share their rows
_AMPLE_BUFFER = 32  # for as many threads as advice ever asks for


class Library:
    """The parts of grain that the adapter knows."""

    def __init__(self) -> None:
        self.dataset = _module("python.dataset.dataset")
        self.prefetch = _module("python.dataset.transformations.prefetch")
        self.processes = _module("python.dataset.transformations.process_prefetch")
        self.interleave = _module("python.dataset.transformations.interleave")
        self.source = _module("python.dataset.transformations.source")
        self.shared_memory = _module("python.ipc.shared_memory_array")
        self.tracebacks = _module("core.traceback_util")
        self.Reading = self.prefetch.PrefetchDatasetIterator
        self.Thread = self.prefetch.ThreadPrefetchDatasetIterator
        self.Process = self.processes.ProcessPrefetchDatasetIterator
        self.Interleave = self.interleave.InterleaveDatasetIterator

    def lookup(self, dataset: Any) -> stages.Part | None:
        """A MapDataset. None if it only passes on what its parent has."""
        own, name = stages.attributes(dataset), _name(type(dataset))
        inputs = stages.held(dataset, self.dataset.MapDataset)
        if name == "with_seed":
            return None
        part = _part(dataset, "__getitem__", inputs)
        if name == "source" and not inputs:
            kind = type(own["_source"])
            label, function = f"source({kind.__name__})", getattr(kind, "__getitem__", None)
            return stages.Part(label, _located(function), traits={"role": "lookup"})
        if name == "sampler":
            kind = type(own["_sampler"])
            return part._replace(label=kind.__name__, function=_located(kind.__getitem__))
        return part

    def iterator(self, iterator: Any) -> stages.Part | None:
        """None for the step with which a DataLoader takes its data out of their records."""
        own = stages.attributes(iterator)
        if isinstance(iterator, self.Reading):
            return _reading(iterator)
        if isinstance(iterator, self.Interleave):
            return self._interleave(iterator)
        if isinstance(iterator, self.Process):
            return stages.Part("process_prefetch", None, traits=_pool(1, own["_buffer_size"], True))
        if isinstance(iterator, self.Thread):
            size = int(own["_target_prefetch_buffer_size"])
            traits = {"queue": "prefetch", "buffer": size} if size else {}
            return stages.Part("thread_prefetch", None, self.inputs(iterator), traits=traits)
        function = own.get("_map_fn")
        if getattr(function, "__module__", None) == _LOADER and not function.__closure__:  # type: ignore[union-attr]
            return None
        return _part(iterator, "__next__", self.inputs(iterator))

    def inputs(self, iterator: Any) -> list[Any]:
        own, kind = stages.attributes(iterator), self.dataset.DatasetIterator
        if isinstance(iterator, self.Thread) and not own["_parents"]:  # as over a DataLoader's
            return stages.held(own["_maybe_nonnative_parent"], kind)
        return [each for each in own.get("_parents", ()) if isinstance(each, kind)]

    def _interleave(self, iterator: Any) -> stages.Part:
        """`mp_prefetch` interleaves a process for each worker, with a thread before each."""
        datasets, count = iterator._datasets, int(iterator._cycle_length)
        buffer = count * int(iterator._iter_buffer_size)
        first = datasets[0] if type(datasets) is list and datasets else None
        if isinstance(first, self.processes.ProcessPrefetchIterDataset):
            traits = _pool(count, 2 * buffer, True) | {"processes_setting": _processes(iterator)}
            return stages.Part("mp_prefetch", None, traits=traits)
        opening = [iterator._prefetch_ds_iter]
        return stages.Part("interleave", None, opening, traits=_pool(count, buffer, False))


def _module(name: str) -> ModuleType:
    """grain imports all of these itself."""
    if (found := sys.modules.get(f"grain._src.{name}")) is None:
        raise MissingHook(f"grain has no {name}")
    return found


def _name(kind: type) -> str:
    """That of the method which makes it, such as `random_map`. A class of the user's keeps its."""
    if not str(kind.__module__).startswith("grain."):
        return kind.__name__
    stem = re.sub("(MapDataset|(Iter)?DatasetIterator|Iterator)$", "", kind.__name__.lstrip("_"))
    name = re.sub("(?<=[a-z])(?=[A-Z])", "_", stem).lower()
    return _NAMES.get(name, name)


def _part(target: Any, method: str, inputs: list[Any]) -> stages.Part:
    kind, own = type(target), stages.attributes(target)
    name = label = _name(kind)
    function = None
    if name != kind.__name__:
        function = next((own[each] for each in _FUNCTIONS if own.get(each) is not None), None)
    if function is not None:
        name, function, title = _users_function(name, function)
        label = f"{name}({title})" if title else name
    return stages.Part(
        label,
        _located(getattr(kind, method) if function is None else function),
        inputs,
        keeps_keys=name in _ONE_TO_ONE,
        traits={"never_blocks": name in _BOOKKEEPING},
        pools_inputs=len(inputs) > _MOST_INPUTS,
    )


def _users_function(name: str, function: Any) -> tuple[str, Any, str | None]:
    """The step's name, the code that it runs, and what to call that if it is not grain's own."""
    owner = function.__self__ if type(function) is MethodType else function
    own, code = stages.attributes(owner), locations.python_function(_located(function))
    if type(owner).__module__ == _LOADER:  # a DataLoader wraps each operation, to unpack records
        inner = own.get("values_batch_fn", own.get("_transform"))
        if inner is not None:
            return _users_function(name, inner)
    elif code is not None and code.__module__ == _LOADER and code.__closure__:
        name = next((each for each in _METHODS if each in code.__code__.co_names), name)
        return _users_function(name, code.__closure__[0].cell_contents)
    if name in _METHODS and name not in own and hasattr(type(owner), name):
        method = getattr(type(owner), name)
        if owner is function or function.__func__ is method:  # a transform goes by its class
            return name, method, type(owner).__name__
    is_grains = code is not None and str(code.__module__).startswith("grain.")
    if is_grains and locations.name_of(function) == "_add_prefetch_and_make_iterator":
        return "open_dataset", function, None
    return name, function, None if is_grains and name == "batch" else locations.name_of(function)


def _located(function: Any) -> Any:
    """A script's function reaches a worker without its file's name, which its lines need."""
    found = locations.python_function(function)
    file = None if found is None else found.__globals__.get("__file__")
    if found is not None and found.__code__.co_filename == _NAMELESS and type(file) is str:
        found.__code__ = _in_file(found.__code__, file)
    return function


def _in_file(code: CodeType, file: str) -> CodeType:
    constants = [_in_file(e, file) if type(e) is CodeType else e for e in code.co_consts]
    return code.replace(co_filename=file, co_consts=tuple(constants))


def _pool(workers: int, buffer: int, processes: bool) -> dict[str, Any]:
    return {"queue": "pool", "workers": workers, "buffer": buffer, "processes": processes}


def _processes(iterator: Any) -> str:
    if getattr(iterator._ctx, "is_dataloader_pipeline", False):
        return "grain.DataLoader(worker_count={})"
    return ".mp_prefetch(grain.MultiprocessingOptions(num_workers={}))"


def _reading(iterator: Any) -> stages.Part:
    threads, buffer = int(iterator._target_num_threads), int(iterator._target_prefetch_buffer_size)
    traits = _pool(min(threads, buffer), buffer, False) if threads and buffer else {}
    with_buffer = ", prefetch_buffer_size={}" * (buffer < _AMPLE_BUFFER)
    traits["never_blocks"] = True
    traits["threads_setting"] = f"grain.ReadOptions(num_threads={{}}{with_buffer})"
    traits["processes_setting"] = _processes(iterator)  # grain can divide the pipeline here
    return stages.Part("to_iter_dataset", None, keeps_keys="queue" not in traits, traits=traits)
