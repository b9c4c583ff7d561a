"""Spans from libraries that were not written for pipespan. A file or folder for each.

An adapter has `install(module, patches)`. It is loaded only while a profile is open and its
library has been imported, and whatever it changed through `patches` is undone afterwards.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from instrument.adapters.patches import Patches
from instrument.base import import_hooks
from instrument.base.warning import describe, left_out, warn_once
from instrument.writing.options import Options
from instrument.writing.session import Session

# The library's module, the adapter's (with its function, if that is not `install`), and what it
# records.
ADAPTERS = (
    ("torch.utils.data", "dataloader.consumer", "DataLoaders"),
    ("torch.utils.data", "dataloader.workers", "a DataLoader's dataset, transforms and collating"),
    ("torch.utils.data", "dataloader.sampling", "a DataLoader's sampler"),
    ("torch.utils.data", "dataloader.obstacles", "what rules out a DataLoader's workers"),
    ("torch.utils.data", "dataloader.wrong_data", "the checks of a DataLoader's data"),
    ("torch.utils.data", "dataloader.startup", "the start and end of a DataLoader's workers"),
    ("torch.utils.data", "dataloader.transfer", "the transfer of a DataLoader's batches"),
    ("torch.utils.data", "dataloader.pinning", "a DataLoader's pinning"),
    ("torch.utils.data", "worker_start", "a hang before a worker's first batch"),
    ("torch.utils.data", "torch.datapipes", "torch's datapipes"),
    (
        "torchdata.stateful_dataloader",
        "dataloader.stateful",
        "a StatefulDataLoader's end and pinning",
    ),
    ("torch", "loop.signals:from_torch", "a loop that has no loader"),
    ("torch._dynamo", "loop.signals:from_compiler", "a compiled loop that has no loader"),
    ("jax._src.api", "loop.signals:from_jax", "a JAX loop that has no loader, and its device"),
    ("torchdata.nodes", "nodes", "torchdata's nodes"),
    ("webdataset", "webdataset", "the steps of webdataset"),
    # Not `datasets` itself: many projects have one of their own.
    ("datasets.iterable_dataset", "huggingface", "the steps of a Hugging Face IterableDataset"),
    ("grain", "grain.iterators", "grain's datasets and workers"),
    ("torch.distributed.rpc.api", "torch.rpc", "torch's RPCs"),
    ("multiprocessing.popen_fork", "children", "how workers die"),
    ("multiprocessing.popen_forkserver", "children:from_server", "how a forkserver's workers die"),
    ("ray", "ray.calls", "Ray's tasks"),
    ("ray.data", "ray.data", "Ray Data's functions"),
)
# Those for the program itself, which need no library.
ALWAYS = (
    ("threading", "loop.inspection", "the code around a loader"),
    ("threading", "process.state", "the state of processes"),
)
# The same for adapters that wait until a profile has one of these options.
ON_REQUEST = (
    ("torch.autograd.profiler", "torch.events", "torch's operators", ("with_torch", "use_cuda")),
    ("torch.autograd.profiler", "torch.marks", "show_in_torch", ("show_in_torch",)),
)

_requested: set[str] = set()
_hooks: list[tuple[str, import_hooks.Hook]] = []
_applied: dict[str, Patches] = {}


def check(options: Options) -> None:
    """Raise if `options` ask for something that cannot be had here."""
    if options.with_lines:
        from instrument.writing.lines import line_profiler_class

        line_profiler_class()
    for module, _, _, names in ON_REQUEST:
        for name in (name for name in names if getattr(options, name)):
            try:
                importlib.import_module(module)
            except ImportError as error:
                raise ImportError(f"{name}=True needs torch: {error}") from error
    if options.use_cuda and not importlib.import_module("torch").cuda.is_available():
        raise RuntimeError(
            "use_cuda=True needs a CUDA device, and torch finds none. "
            "with_torch=True records the operators without device time."
        )


def if_installed(adapter: str, function: str) -> Callable[..., Any]:
    """Calls that function of the adapter, or does nothing while the adapter is not installed."""
    call = import_hooks.if_loaded(f"{__name__}.{adapter}", function)
    return lambda *args: call(*args) if adapter in _applied else None


def tell(callbacks: list[Callable[[Session], None]], session: Session) -> None:
    for callback in callbacks:
        try:
            callback(session)
        except Exception as error:
            warn_once(callback, f"some spans of another library are lost: {describe(error)}")


def _install(adapter: str, what: str, module: ModuleType) -> None:
    if adapter in _applied:  # its library was imported a second time
        _applied.pop(adapter).undo()
    patches = Patches()
    try:
        file, _, function = adapter.partition(":")
        getattr(importlib.import_module(f"{__name__}.{file}"), function or "install")(
            module, patches
        )
    except Exception as error:
        patches.undo()
        left_out(f"{what} with this version of {module.__name__.partition('.')[0]}", error)
    else:
        _applied[adapter] = patches


def follow(sessions: list[Session]) -> None:
    if sessions and not _hooks:
        for name, adapter, what in (*ALWAYS, *ADAPTERS):
            _hooks.append((name, functools.partial(_install, adapter, what)))
        for name, hook in _hooks:
            import_hooks.when_imported(name, hook)
    elif not sessions:
        while _hooks:
            import_hooks.cancel(*_hooks.pop())
        while _applied:
            _applied.popitem()[1].undo()
        _requested.clear()
    for name, adapter, what, options in ON_REQUEST:
        asked = any(getattr(each.options, option) for each in sessions for option in options)
        if asked and adapter not in _requested:
            _requested.add(adapter)
            _hooks.append((name, functools.partial(_install, adapter, what)))
            import_hooks.when_imported(*_hooks[-1])
