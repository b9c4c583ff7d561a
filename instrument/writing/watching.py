"""Has the core's watchdog follow each thread that records, and notes how recording ended."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence

from _native.hangs import watchdog
from _native.journal import tally_rows
from _native.journal.writer import Journal
from _native.system.clock import now_ns
from instrument.writing import files
from instrument.writing.session import Session
from instrument.writing.swallowed import listener_for

STOPPED = "stopped"  # a tally: the time or 0, the pid, and one of these:
AS_PLANNED, BY_AN_ERROR, BY_AN_INTERRUPT = range(3)

pause = watchdog.pause
after_fork = watchdog.after_fork
_leaves_in: int | None = None  # the process that has arranged to say when it leaves


def watch(journal: str, sessions: Sequence[Session], leave: Callable[[], None]) -> None:
    """Looks at this thread go beside that journal. A child that skips `atexit` calls `leave`."""
    global _leaves_in
    watchdog.watch(_paths(journal, sessions), listener_for)
    is_a_child = getattr(sys.modules.get("multiprocessing.process"), "_parent_process", None)
    if is_a_child and _leaves_in != os.getpid():
        from multiprocessing.util import Finalize

        _leaves_in = os.getpid()
        Finalize(None, leave, exitpriority=-99)


def forget(journal: str, sessions: Sequence[Session]) -> None:
    watchdog.forget(_paths(journal, sessions))


def resume() -> None:
    """In the parent. `os.fork` calls it through `if_loaded`, which adds a frame."""
    watchdog.resume(sys._getframe(1).f_back)


def note_stop(journal: Journal) -> None:
    """Without this, a reader takes the end of the journal for a kill."""
    error = sys.exc_info()[1]
    if error is None and not hasattr(sys, "ps1"):
        error = getattr(sys, "last_value", None)  # at exit
    manner = BY_AN_ERROR if isinstance(error, Exception) else AS_PLANNED
    manner = BY_AN_INTERRUPT if isinstance(error, KeyboardInterrupt) else manner
    tally_rows.put_in_process(journal, STOPPED, (now_ns(), os.getpid(), manner))


def note_start(journal: Journal) -> None:
    """It may be one that has stopped before."""
    tally_rows.put_in_process(journal, STOPPED, (0, 0, AS_PLANNED))


def _paths(journal: str, sessions: Sequence[Session]) -> list[bytes]:
    stored = [session for session in sessions if session.directory is not None]
    return [os.fsencode(files.path_in(each, journal, files.LOOKS[-1])) for each in stored]
