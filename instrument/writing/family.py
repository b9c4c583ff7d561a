"""How child processes learn what their ancestors record, even if they were started earlier.

Before its first child, a process makes a board: a nameless file that lists its open profiles.
Children inherit the boards of all their ancestors. The first board also holds the bell.
"""

from __future__ import annotations

import json
import mmap
import os
import time
import zlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from _native import bell
from instrument import place
from instrument.importing import when_imported
from instrument.notices import describe, warn_once

_TEXT_AT = 64

_ancestors: list[int] = []
_board: int | None = None
_posted: list[dict[str, Any]] = []
on_joined: list[Callable[[], None]] = []


def post(sessions: list[dict[str, Any]]) -> None:
    """Tell this process's descendants what to record. The caller rings the bell."""
    _posted[:] = sessions
    if _board is not None:
        text = json.dumps(sessions).encode()
        head = f"{len(text):08x}{zlib.crc32(text):08x}".encode()
        try:
            os.pwrite(_board, head + text, _TEXT_AT)
        except OSError as error:
            _warn(error)


def inherited() -> list[dict[str, Any]]:
    """What the ancestors record now."""
    return [session for board in _ancestors for session in _read(board)]


def _read(board: int) -> list[dict[str, Any]]:
    for attempt in range(100):
        try:
            head = os.pread(board, 16, _TEXT_AT)
            text = os.pread(board, int(head[:8], 16), _TEXT_AT + 16)
            if zlib.crc32(text) == int(head[8:], 16):
                return json.loads(text)  # type: ignore[no-any-return]
        except (OSError, ValueError):  # the program has closed the descriptor
            break
        time.sleep(attempt * 1e-5)  # it is being rewritten
    return []


def _expect_child() -> None:
    global _board
    if _board is not None:
        return
    try:
        board = _nameless_file()
        os.pwrite(board, bytes(_TEXT_AT), 0)
        if not _ancestors:
            _share_bell(board)
    except OSError as error:
        _warn(error)
        return
    _board = board
    post(list(_posted))


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("pipespan")
    import tempfile

    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _share_bell(board: int) -> None:
    bell.share(mmap.mmap(board, _TEXT_AT))


def _warn(error: OSError) -> None:
    warn_once("family", f"child processes will not be recorded: {describe(error)}")


def _after_fork() -> None:
    global _board
    if _board is not None:
        _ancestors.append(_board)
    _board = None
    _posted.clear()


class _Heritage:
    """Rides in the settings that multiprocessing pickles for each child that it spawns."""

    def __reduce__(self) -> tuple[Any, ...]:
        from multiprocessing import context, reduction

        if context.get_spawning_popen() is None:
            return _Heritage, ()
        _expect_child()
        boards = _ancestors if _board is None else [*_ancestors, _board]
        shared = [reduction.DupFd(board) for board in boards]
        return _join, (shared, place.rank(), place.launch_of_child())


def _join(boards: list[Any], rank: place.Share | None, launch: Any) -> _Heritage:
    place.inherited_rank, place.launch = rank, launch
    try:
        _ancestors[:] = [board.detach() for board in boards]
        for board in _ancestors:
            os.set_inheritable(board, False)
        if _ancestors:
            _share_bell(_ancestors[0])
    except OSError as error:
        _warn(error)
    for callback in on_joined:
        callback()
    return _Heritage()


def _ride_along(process: ModuleType) -> None:
    process.current_process()._config["pipespan"] = _Heritage()


os.register_at_fork(before=_expect_child, after_in_child=_after_fork)
when_imported("multiprocessing.process", _ride_along)
