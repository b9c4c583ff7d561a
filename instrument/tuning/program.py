"""Runs in each Python process of a program that `pipespan tune` has started, and finds its loop."""

from __future__ import annotations

import functools
import os
import sys
from types import ModuleType
from typing import Any

from instrument.base.import_hooks import when_imported
from instrument.tuning import channel

_LOADERS = {
    "torch.utils.data": "DataLoader",
    "torchdata.stateful_dataloader": "StatefulDataLoader",
}


def start() -> None:
    """Called before the program. Little is imported, as most of its processes have no loop."""
    send = functools.partial(channel.send, os.environ[channel.ADDRESS])
    if os.environ.get(channel.AUDITS):
        from instrument.tuning.guard import audit

        audit.watch_this_process(lambda change: send("change", change))
    seconds = float(os.environ[channel.SECONDS])

    @functools.cache
    def loops_of(process: int) -> Any:
        from instrument.tuning.loops import Loops

        return Loops(seconds, send)

    def install(name: str, module: ModuleType) -> None:
        kind = getattr(module, name)
        original = kind._get_iterator

        def _get_iterator(loader: Any) -> Any:
            if sys.modules["torch.utils.data"].get_worker_info() is not None:
                return original(loader)
            return loops_of(os.getpid()).iterator_for(loader)

        kind._get_iterator = _get_iterator

    for module, name in _LOADERS.items():
        when_imported(module, functools.partial(install, name))
