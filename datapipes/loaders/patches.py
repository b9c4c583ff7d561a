"""Every method of another library that pipes need to wrap, for the life of the process."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from instrument.base.signatures import passing_for

_LIGHTNING = {
    "fit_loop": {
        "_FitLoop.on_advance_start": "lightning.begin_epoch",
        "_FitLoop.on_save_checkpoint": "lightning.save_states",
        "_FitLoop._load_combined_loader_states": "lightning.load_states",
    },
    "fetchers": {"_DataFetcher.__next__": "lightning.fetch"},
    "evaluation_loop": {"_EvaluationLoop.reset": "lightning.begin_evaluation"},
}
# For each module, its methods and our functions, which get the original and then its arguments.
PATCHES = {
    "torch.utils.data.dataloader": {
        "DataLoader.__init__": "torch.accept_shuffle",
        "DataLoader.__len__": "torch.length",
        "_SingleProcessDataLoaderIter.__init__": "torch.begin_in_process",
        "_MultiProcessingDataLoaderIter.__init__": "torch.start_workers",
        "_MultiProcessingDataLoaderIter._reset": "torch.resume_workers",
    },
    "torchdata.stateful_dataloader.stateful_dataloader": {
        "StatefulDataLoader.__init__": "torch.accept_shuffle",
        "StatefulDataLoader.__iter__": "torchdata.heed_set_epoch",
        "StatefulDataLoader.state_dict": "torchdata.refuse_if_read_ahead",
        "_StatefulSingleProcessDataLoaderIter.__init__": "torchdata.begin",
        "_StatefulSingleProcessDataLoaderIter._next_data": "torchdata.fetch",
        "_StatefulSingleProcessDataLoaderIter.state_dict": "torchdata.add_to_state",
        "_StatefulMultiProcessingDataLoaderIter.__init__": "torchdata.begin",
        "_StatefulMultiProcessingDataLoaderIter._reset": "torch.resume_workers",
        "_StatefulMultiProcessingDataLoaderIter.state_dict": "torchdata.add_to_state",
    },
    "accelerate.data_loader": {
        "DataLoaderAdapter.__init__": "accelerate.build",
        "DataLoaderShard.__iter__": "accelerate.iterate",
        "DataLoaderShard.__len__": "accelerate.length",
        "DataLoaderShard.set_epoch": "accelerate.set_epoch",
        "DataLoaderDispatcher.__iter__": "accelerate.iterate",
        "DataLoaderDispatcher.__len__": "accelerate.length",
        "DataLoaderDispatcher.set_epoch": "accelerate.set_epoch",
        "IterableDatasetShard.__iter__": "accelerate.iterate_shard",
        "IterableDatasetShard.__len__": "accelerate.length",
    },
    **{
        f"{package}.loops.{module}": methods
        for package in ("lightning.pytorch", "pytorch_lightning")
        for module, methods in _LIGHTNING.items()
    },
}
_applied: set[tuple[Any, str]] = set()


def apply(library: str, module: ModuleType) -> None:
    for theirs, ours in PATCHES[library].items():
        (class_name, method), (file, function) = theirs.split("."), ours.split(".")
        kind = getattr(module, class_name, None)
        if (kind, method) not in _applied and hasattr(kind, method):  # an old release may lack it
            _applied.add((kind, method))
            around = getattr(import_module(f"{__package__}.{file}"), function)
            setattr(kind, method, _wrapped(getattr(kind, method), around))


def _wrapped(original: Callable[..., Any], around: Callable[..., Any]) -> Callable[..., Any]:
    @passing_for(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    return method
