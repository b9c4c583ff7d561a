"""Has Linux ask before each system call that could change a file, whatever code makes it.

See seccomp_unotify(2). This guards against accidents, and is no sandbox.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import platform
import queue
import re
import struct
import sys
import threading
from collections.abc import Callable

from instrument.tuning.guard.files import Change, opening

_MACHINES = {"x86_64": (0, 0xC000003E, 317), "aarch64": (1, 0xC00000B7, 277)}
# The call's numbers on those machines, its kind and its arguments: a path, the folder that the
# next path is relative to, flags, the address of flags ("how"), or something else.
_CALLS = [
    ((2, None), "open", "path flags"),
    ((257, 56), "open", "folder path flags"),
    ((437, 437), "open", "folder path how"),
    ((85, None), "write", "path"),  # creat
    ((76, 45), "write", "path"),  # truncate
    ((87, None), "delete", "path"),
    ((263, 35), "delete", "folder path"),
    ((82, None), "rename", "path path"),
    ((264, 38), "rename", "folder path folder path"),
    ((316, 276), "rename", "folder path folder path"),
    ((83, None), "make", "path"),  # mkdir
    ((258, 34), "make", "folder path"),
    ((88, None), "make", "other path"),  # symlink
    ((266, 36), "make", "other folder path"),
    ((86, None), "link", "path path"),
    ((265, 37), "link", "folder path folder path"),
]
_LOAD, _IF_EQUAL, _IF_ANY, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _ASK = 0x7FFF0000, 0x7FC00000
_RECEIVE, _SEND, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
_NO_NEW_PRIVILEGES, _SET_FILTER, _NEW_LISTENER, _CONTINUE, _WAKE_AT_ONCE = 38, 1, 8, 1, 1
_WORKING_DIRECTORY = -100
_REQUEST, _REPLY = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
# A worker makes and unlinks one of these for each tensor, so they are answered first.
_SHARED_MEMORY = ("/dev/shm/torch_", "/dev/shm/sem.")
_OWN_STREAMS = ("/dev/stdout", "/dev/stderr")

Calls = dict[int, tuple[str, list[str]]]


def watch_children(permits: Callable[[Change], bool]) -> bool:
    """Covers what the main thread starts from now on. False if this system cannot do it."""
    if not _is_supported():
        return False
    column, architecture, seccomp = _MACHINES[platform.machine()]
    calls = {
        number: (kind, names.split())
        for numbers, kind, names in _CALLS
        if (number := numbers[column]) is not None
    }
    code = ctypes.create_string_buffer(_filter(architecture, calls))
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(code))
    listeners = queue.SimpleQueue[int]()
    # Started first, as a later thread would inherit the filter and wait for itself.
    threading.Thread(target=lambda: _answer(listeners.get(), calls, permits), daemon=True).start()
    libc, word = ctypes.CDLL(None), ctypes.c_ulong
    libc.prctl(_NO_NEW_PRIVILEGES, word(1), word(0), word(0), word(0))
    listener: int = libc.syscall(word(seccomp), word(_SET_FILTER), word(_NEW_LISTENER), program)
    listeners.put(listener)
    return listener >= 0


def _is_supported() -> bool:
    if sys.platform != "linux" or platform.machine() not in _MACHINES:
        return False
    with contextlib.suppress(OSError), open("/proc/sys/kernel/yama/ptrace_scope") as scope:
        if int(scope.read()) > 1:  # a child's memory cannot be read
            return False
    release = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    return release >= (5, 5) and os.path.exists("/proc/self/mem")


def _filter(architecture: int, calls: Calls) -> bytes:
    """A BPF program. Opening a file only to read it costs nothing."""
    allow, ask = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _ASK)
    lines = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, architecture), allow, (_LOAD, 0, 0, 0)]
    for number, (_, names) in calls.items():
        body = [ask]
        if "flags" in names:
            writes = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC
            load = (_LOAD, 0, 0, 16 + 8 * names.index("flags"))
            body = [load, (_IF_ANY, 0, 1, writes), ask, allow]
        lines += [(_IF_EQUAL, 0, len(body), number), *body]
    return b"".join(struct.pack("HBBI", *line) for line in [*lines, allow])


def _answer(listener: int, calls: Calls, permits: Callable[[Change], bool]) -> None:
    if listener < 0:
        return
    with contextlib.suppress(OSError):  # before Linux 6.6
        fcntl.ioctl(listener, _SET_FLAGS, _WAKE_AT_ONCE)
    while True:
        with contextlib.suppress(FileNotFoundError, InterruptedError):  # the caller has gone
            request = fcntl.ioctl(listener, _RECEIVE, bytes(_REQUEST.size))
            serial, thread, _, number, _, _, *values = _REQUEST.unpack(request)
            try:
                change = None if thread == os.getpid() else _change(thread, *calls[number], values)
                is_permitted = change is None or permits(change)
            except (OSError, ValueError, OverflowError):
                is_permitted = False
            reply = (0, _CONTINUE) if is_permitted else (-errno.EACCES, 0)
            fcntl.ioctl(listener, _SEND, _REPLY.pack(serial, 0, *reply))


def _change(thread: int, kind: str, names: list[str], values: list[int]) -> Change | None:
    process, folder, flags, paths = f"/proc/{thread}", _WORKING_DIRECTORY, 0, list[str]()
    memory = os.open(f"{process}/mem", os.O_RDONLY)
    try:
        for name, value in zip(names, values, strict=False):
            if name == "folder":
                folder = ctypes.c_int(value).value
            elif name == "flags":
                flags = value
            elif name == "how":
                flags = int.from_bytes(os.pread(memory, 8, value), sys.byteorder)
            elif name == "path":
                path = os.fsdecode(os.pread(memory, 4096, value).partition(b"\0")[0])
                if path.startswith(_SHARED_MEMORY) or path in _OWN_STREAMS:
                    return None
                start = "cwd" if folder == _WORKING_DIRECTORY else f"fd/{folder}"
                path = re.sub(r"^/(proc/self|proc/thread-self|dev(?=/fd/))", process, path)
                paths.append(os.path.join(process, start, path))
    finally:
        os.close(memory)
    return opening(paths[0], flags) if kind == "open" else Change(kind, *paths)
