"""Keeps a directory within `max_bytes` as windows and inner profiles come and go."""

from __future__ import annotations

import contextlib
import os
import re
from collections import defaultdict

from _native.system.errors import pass_on_interrupt
from instrument.writing import files
from instrument.writing.files import LOOKS, OWNER, SPANS, TOTALS
from instrument.writing.session import Session


def trim(session: Session, opened: str | None = None) -> None:
    """Each inner profile leaves a journal in an outer one. The oldest give up all but totals."""
    if session.directory is None or session.options.max_bytes is None:
        return
    try:
        if session.inherited and not session.sizes:
            session.sizes = dict.fromkeys(_left_by_earlier_processes(session), 0)
        for name in [*filter(None, [opened]), *session.sizes]:
            if not session.sizes.get(name) or name in (*session.journals, *session.growing):
                session.sizes[name] = _size(session, name)
        session.growing = set(session.journals)
        excess = sum(session.sizes.values()) - session.options.max_bytes
        for name in [name for name in session.sizes if name not in session.journals]:
            if excess > 0 and not files.is_only_for(session, name) and _absorb(session, name):
                excess -= session.sizes.pop(name)
    except OSError as error:
        session.warn_of_disk(error)


def _left_by_earlier_processes(session: Session) -> list[str]:
    ours = re.compile(rf"{re.escape(session.id)}-(\w+-{files.role()}-\d+){re.escape(TOTALS)}")
    found = {}
    for entry in os.scandir(session.directory):
        if name := ours.fullmatch(entry.name):
            with contextlib.suppress(FileNotFoundError):
                found[name[1]] = entry.stat().st_mtime_ns
    return sorted(found, key=found.__getitem__)


def _size(session: Session, name: str) -> int:
    size = 0
    for suffix in (TOTALS, SPANS):
        with contextlib.suppress(FileNotFoundError):
            size += os.stat(files.path_in(session, name, suffix)).st_size
    return size


def _absorb(session: Session, name: str) -> bool:
    """False if something still writes to it."""
    from _native.recording.merging import absorb

    path = files.path_in(session, name, TOTALS)
    with contextlib.suppress(FileNotFoundError), open(path, "rb+") as file:
        if not files.lock(file.fileno(), path):
            return False
        for suffix in LOOKS:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(files.path_in(session, name, suffix))
        if os.path.lexists(path):  # another process may have been first
            try:
                absorb(files.journal_of_earlier_totals(session), file.read())
            except ValueError as error:  # damaged, which the reader will say
                pass_on_interrupt(error)
                return False
        for each in (path, files.path_in(session, name, SPANS), path + OWNER):
            os.unlink(each)
    return True


def drop_old_windows(windows: list[str], session: Session) -> None:
    """`windows` are the ids of a profile's windows in its directory, up to that of `session`."""
    if not session.kept or session.directory is None or session.options.max_bytes is None:
        del windows[:]
        return
    found: dict[str, list[os.DirEntry[str]]] = defaultdict(list)
    with contextlib.suppress(FileNotFoundError):
        for entry in os.scandir(session.directory):
            found[entry.name.partition("-")[0]].append(entry)
        sizes = {each: sum(entry.stat().st_size for entry in found[each]) for each in windows}
        processes = sum(entry.name.endswith(TOTALS) for entry in found[session.id])
        excess = sum(sizes.values()) - session.options.max_bytes * max(1, processes)
        while excess > 0 and len(windows) > 1:
            excess -= sizes[oldest := windows.pop(0)]
            for entry in found[oldest]:
                os.unlink(entry.path)
