"""What every worker process of ours does first, and how its end is told."""

from __future__ import annotations

import contextlib
import fcntl
import multiprocessing
import os
import signal
import sys
from typing import Any


class WorkerDied(RuntimeError):
    pass


def death_of(process: Any) -> str:
    code = process.exitcode
    how = f"signal {-code}" if code is not None and code < 0 else f"exit code {code}"
    return f"worker process {process.pid} died with {how}"


def against_starting_any() -> str | None:
    if multiprocessing.current_process().daemon:
        return "a daemonic process cannot start workers"
    if (gevent := sys.modules.get("gevent.monkey")) and gevent.is_module_patched("socket"):
        return "gevent has patched the standard library"
    return None


def context_for(start_method: str | None) -> Any:
    """`get_context(None)` would fix the program's start method for good."""
    default = multiprocessing.get_start_method(allow_none=True)
    return multiprocessing.get_context(
        start_method or default or multiprocessing.get_all_start_methods()[0]
    )


def become_a_worker() -> None:
    _leave_signals_to_the_parent()
    _die_with_the_parent()
    if (torch := sys.modules.get("torch")) is not None:
        torch.set_num_threads(1)  # a forked worker would hang in torch's thread pool


def _leave_signals_to_the_parent() -> None:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, lambda *_: None)  # SIG_IGN would pass to the work's subprocesses
    signal.siginterrupt(signal.SIGINT, False)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # how multiprocessing ends a worker at exit


def _die_with_the_parent() -> None:
    """On Linux, even in work that holds the GIL: the kernel signals when this pipe closes."""
    parent = multiprocessing.parent_process()
    if parent is not None and hasattr(fcntl, "F_SETSIG"):
        with contextlib.suppress(OSError):
            fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
