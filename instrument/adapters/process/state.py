"""Starts the watches in this folder, and takes their readings when the core looks at a worker."""

from __future__ import annotations

import contextlib
import gc
import importlib
import threading
import time
from types import ModuleType

from _native.adapters.garbage import on_collection
from _native.stages import running
from instrument.adapters.patches import Patches
from instrument.adapters.process import shared_memory, threads
from instrument.adapters.process.memory import Memory
from instrument.base import machine
from instrument.stage import Stage

_memory = Memory(0)


def install(module: ModuleType, patches: Patches) -> None:
    def remove() -> None:
        with contextlib.suppress(ValueError):  # the program has cleared the list
            gc.callbacks.remove(on_collection)

    importlib.import_module("psutil")  # once, and not by the fork handler of every worker
    gc.callbacks.append(on_collection)
    patches.on_undo(remove)


def after_fork() -> None:
    global _memory
    _memory = Memory(machine.anonymous_bytes())


def inspect_worker(stage: Stage) -> None:
    if threading.get_ident() != threading.main_thread().ident or stage.aside:
        return
    began = time.thread_time_ns()
    _memory.note(stage)
    if _memory.looks.bit_count() == 1 and _memory.looks > 1:
        threads.note(stage)
    shared_memory.note(stage)
    running.add(stage, overhead_ns=time.thread_time_ns() - began)
