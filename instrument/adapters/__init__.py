"""Spans from libraries that were not written for pipespan. Each adapter is one file here.

An adapter has `install(module, patches)`. It is loaded only while a profile is open and its
library has been imported, and whatever it changed through `patches` is undone afterwards.
"""

from __future__ import annotations

import functools
import importlib
from types import ModuleType

from instrument import importing
from instrument.adapters.patches import Patches
from instrument.notices import describe, warn_once
from instrument.writing import switchboard
from instrument.writing.options import Options
from instrument.writing.session import Session

# The library's module, and the adapter's.
ADAPTERS = (("torch.utils.data", "dataloader"),)

_hooks: list[tuple[str, importing.Hook]] = []
_applied: list[Patches] = []


def check(options: Options) -> None:
    """Raise if `options` ask for something that cannot be had here."""
    if options.with_lines:
        from instrument.writing.lines import line_profiler_class

        line_profiler_class()


def _install(adapter: str, module: ModuleType) -> None:
    patches = Patches()
    try:
        importlib.import_module(f"{__name__}.{adapter}").install(module, patches)
    except Exception as error:
        patches.undo()
        warn_once(
            ("adapter", adapter),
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


switchboard.on_change.append(_follow)
