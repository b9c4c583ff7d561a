"""Spans from libraries that were not written for pipespan. Each adapter is one file here.

An adapter has `install(module, patches)`. It is loaded only while a profile is open and its
library has been imported, and whatever it changed through `patches` is undone afterwards.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from instrument import importing
from instrument.adapters.patches import Patches
from instrument.notices import describe, warn_once
from instrument.writing import switchboard
from instrument.writing.options import Options
from instrument.writing.session import Session

# The library's module, and the adapter's.
ADAPTERS = (
    ("torch.utils.data", "dataloader"),
    ("torch.utils.data", "torch_datapipes"),
    ("torchdata.nodes", "nodes"),
    ("webdataset", "webdataset"),
    ("datasets.iterable_dataset", "huggingface"),  # many projects have a `datasets` of their own
    ("torch.distributed.rpc.api", "torch_rpc"),
    ("ray", "ray_calls"),
    ("ray.data", "ray_data"),
)
# The same for adapters that wait until a profile has one of these options.
ON_REQUEST = (
    ("torch.autograd.profiler", "torch_events", ("with_torch", "use_cuda")),
    ("torch.autograd.profiler", "torch_marks", ("show_in_torch",)),
)

# Adapters add to these, to hear of each section of a profile on the thread that delimits it.
after_start: list[Callable[[Session], None]] = []
before_stop: list[Callable[[Session], None]] = []

_requested: set[str] = set()
_hooks: list[tuple[str, importing.Hook]] = []
_applied: list[Patches] = []


def check(options: Options) -> None:
    """Raise if `options` ask for something that cannot be had here."""
    if options.with_lines:
        from instrument.writing.lines import line_profiler_class

        line_profiler_class()
    for module, _, names in ON_REQUEST:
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


def subscribe(patches: Patches, callbacks: list[Any], callback: Callable[..., Any]) -> None:
    """Keep `callback` among `callbacks` until `patches` are undone."""
    callbacks.append(callback)
    patches.on_undo(lambda: callbacks.remove(callback))


def tell(callbacks: list[Callable[[Session], None]], session: Session) -> None:
    for callback in list(callbacks):
        try:
            callback(session)
        except Exception as error:
            warn_once(callback, f"some spans of another library are lost: {describe(error)}")


def _install(adapter: str, module: ModuleType) -> None:
    patches = Patches()
    try:
        importlib.import_module(f"{__name__}.{adapter}").install(module, patches)
    except Exception as error:
        patches.undo()
        warn_once(
            ("adapter", describe(error)),  # one library may have several adapters
            f"this version of {module.__name__} is not profiled: {describe(error)}",
        )
    else:
        _applied.append(patches)


def _follow(sessions: list[Session]) -> None:
    if sessions and not _hooks:
        _hooks.extend((name, functools.partial(_install, adapter)) for name, adapter in ADAPTERS)
        for name, hook in _hooks:
            importing.when_imported(name, hook)
    elif not sessions:
        while _hooks:
            importing.cancel(*_hooks.pop())
        while _applied:
            _applied.pop().undo()
        _requested.clear()
    for name, adapter, options in ON_REQUEST:
        asked = any(getattr(each.options, option) for each in sessions for option in options)
        if asked and adapter not in _requested:
            _requested.add(adapter)
            _hooks.append((name, functools.partial(_install, adapter)))
            importing.when_imported(*_hooks[-1])


switchboard.on_change.append(_follow)
