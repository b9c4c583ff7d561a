"""A fork copies every lock as it is, and the threads that held one are not there to release it.

Python renews the locks of `threading`, `logging` and `random` itself. These are the others that a
worker is likely to need.
"""

from __future__ import annotations

import _thread
import contextlib
import gc
import importlib
import io
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

IMPORT_TIMEOUT_S = 10.0
# In torch's `GeneratorImpl`, a `std::mutex` follows the virtual table and the reference counts.
_MUTEX_OFFSET, _MUTEX_SIZE = 16, 40

# Imports that may not end before the pipeline does, as when it runs at a module's top level.
_lasting_imports: set[str] = set()


class _Here(threading.local):
    is_forking_a_worker = False


_here = _Here()
# Once filelock is imported, as by Hugging Face's libraries, a fork during another one raises.
_one_at_a_time = threading.RLock()


def fork_worker(start: Callable[[], None]) -> None:
    """Other threads finish their imports first, or the worker would get half a module."""
    deadline = time.monotonic() + IMPORT_TIMEOUT_S
    while names := _imports(own=False) - _lasting_imports:
        if time.monotonic() > deadline:
            _lasting_imports.update(names)
        time.sleep(0.002)
    _here.is_forking_a_worker = True
    try:
        with _one_at_a_time:
            start()
    finally:
        _here.is_forking_a_worker = False


def note_own_imports() -> None:
    """For a thread that starts another, and may then wait for it within these imports."""
    _lasting_imports.update(_imports(own=True))


def _import_locks() -> dict[str, Any]:
    return getattr(importlib._bootstrap, "_module_locks", {})


def _imports(own: bool) -> set[str]:
    """The modules that this thread is importing, or else those that the others are."""
    owners = {name: getattr(lock(), "owner", None) for name, lock in _import_locks().copy().items()}
    return {name for name, by in owners.items() if by and (by == _thread.get_ident()) == own}


def after_fork() -> None:
    """For any child, since a DataLoader's workers are forked beside our threads too."""
    global _one_at_a_time
    is_worker, _here.is_forking_a_worker = _here.is_forking_a_worker, False
    _one_at_a_time = threading.RLock()
    if is_worker:
        gc.freeze()  # the finalizers of the parent's garbage would act on the parent's files
        _renew_streams()
    for name in _imports(own=False):
        del _import_locks()[name]
        if is_worker and name not in _lasting_imports:  # it has only just begun
            sys.modules.pop(name, None)
    with contextlib.suppress(KeyError, AttributeError):  # not imported, or only in part
        _renew(sys.modules["tqdm.std"].TqdmDefaultWriteLock.th_lock)
    with contextlib.suppress(KeyError, AttributeError):
        numpy = sys.modules["numpy.random.mtrand"]
        if _renew(numpy._rand._bit_generator.lock):
            numpy.seed()  # its state was half updated
    with contextlib.suppress(KeyError, AttributeError):
        _renew_generator(sys.modules["torch"])


def _renew(lock: Any) -> bool:
    """Returns whether it was held."""
    if lock.acquire(False):
        lock.release()
        return False
    lock._at_fork_reinit()
    return True


def _renew_generator(torch: Any) -> None:
    """torch has no call that holds this lock across a fork, frees it, or replaces the generator."""
    import ctypes

    def is_zeroed(generator: Any) -> bool:
        return not any(ctypes.string_at(generator._cdata + _MUTEX_OFFSET, _MUTEX_SIZE))

    inherited = torch.default_generator
    # A free mutex is all zeros. If a new generator has anything else there, the layout is another.
    if not is_zeroed(inherited) and is_zeroed(torch.Generator("cpu")):
        ctypes.memset(inherited._cdata + _MUTEX_OFFSET, 0, _MUTEX_SIZE)
        inherited.seed()


def _renew_streams() -> None:
    """A buffer that is initialized again has a new lock, and none of the parent's bytes."""
    handlers = [each() for each in getattr(sys.modules.get("logging"), "_handlerList", ())]
    streams: list[Any] = [sys.stdin, sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__]
    for stream in streams + [getattr(each, "__dict__", {}).get("stream") for each in handlers]:
        with contextlib.suppress(AttributeError, OSError, ValueError):  # it is none, or closed
            buffer = stream.buffer
            if type(buffer) in (io.BufferedReader, io.BufferedWriter) and not buffer.closed:
                buffer.__init__(buffer.raw)
