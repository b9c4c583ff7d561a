"""How child processes learn what their ancestors record, even if they were started earlier.

Before its first child, a process makes a listing: a nameless file that lists its open profiles.
Children inherit the listings of all their ancestors. The first one also holds the change counter.
"""

from __future__ import annotations

import json
import os
import time
import zlib
from types import ModuleType
from typing import Any

from _native.system import changes
from _native.system.descriptors import Descriptor
from _native.system.errors import pass_on_interrupt
from instrument.base import hooks, topology
from instrument.base.warning import describe, warn_once

_TEXT_AT = 64

_ancestors: list[Descriptor] = []
_listing: Descriptor | None = None
_posted: list[dict[str, Any]] = []


def post(sessions: list[dict[str, Any]]) -> None:
    """Tell this process's descendants what to record. The caller announces the change."""
    _posted[:] = sessions
    if _listing is not None and _is_open(_listing):
        text = json.dumps(sessions).encode()
        head = f"{len(text):08x}{zlib.crc32(text):08x}".encode()
        try:
            os.pwrite(_listing.fileno(), head + text, _TEXT_AT)
        except OSError as error:
            _warn(error)


def inherited() -> list[dict[str, Any]]:
    """What the ancestors record now."""
    return [session for listing in _ancestors for session in _read(listing)]


def _read(listing: Descriptor) -> list[dict[str, Any]]:
    for attempt in range(100):
        try:
            head = os.pread(listing.fileno(), 16, _TEXT_AT)
            text = os.pread(listing.fileno(), int(head[:8], 16), _TEXT_AT + 16)
            if zlib.crc32(text) == int(head[8:], 16):
                return json.loads(text)  # type: ignore[no-any-return]
        except (OSError, ValueError) as error:  # the program has closed the descriptor
            pass_on_interrupt(error)
            break
        time.sleep(attempt * 1e-5)  # it is being rewritten
    return []


def expect_child() -> None:
    global _listing
    if _listing is not None and _is_open(_listing):
        return
    _ancestors[:] = filter(_is_open, _ancestors)
    try:
        listing = Descriptor(_nameless_file())
        os.pwrite(listing.fileno(), bytes(_TEXT_AT), 0)
        if not _ancestors:
            changes.share(listing.fileno())
    except OSError as error:
        _warn(error)
        return
    _listing = listing
    post(list(_posted))


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("pipespan")
    import tempfile

    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _is_open(listing: Descriptor) -> bool:
    try:
        listing.fileno()
    except OSError:
        return False
    return True


def _warn(error: OSError) -> None:
    warn_once("inheritance", f"child processes will not be recorded: {describe(error)}")


def after_fork() -> None:
    global _listing
    if _listing is not None:
        _ancestors.append(_listing)
    _listing = None
    _posted.clear()


class _Inheritance:
    """Rides in the settings that multiprocessing pickles for each child that it spawns."""

    def __reduce__(self) -> tuple[Any, ...]:
        from multiprocessing import context, reduction

        if context.get_spawning_popen() is None:
            return _Inheritance, ()
        expect_child()
        listings = _ancestors if _listing is None else [*_ancestors, _listing]
        shared = [reduction.DupFd(each.fileno()) for each in listings if _is_open(each)]
        return _join, (shared, topology.rank(), topology.iteration_of_child())


def _join(listings: list[Any], rank: topology.Share | None, iteration: Any) -> _Inheritance:
    topology.inherited_rank, topology.loader_iteration = rank, iteration
    try:
        _ancestors[:] = [Descriptor(listing.detach()) for listing in listings]
        for listing in _ancestors:
            os.set_inheritable(listing.fileno(), False)
        if _ancestors:
            changes.share(_ancestors[0].fileno())
    except OSError as error:
        _warn(error)
    for callback in hooks.joined_parent:
        callback()
    return _Inheritance()


def send_to_spawned_children(process: ModuleType) -> None:
    process.current_process()._config["pipespan"] = _Inheritance()
