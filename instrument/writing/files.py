"""A journal's files.

A process keeps one journal for each set of profiles that are open together, and links its files
into the directory of each. So a span is written once, and a profile is just its directory.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import itertools
import json
import os
import re
import zlib
from collections.abc import Callable, Sequence

from _native.journal import Journal, StepCount
from _native.recorder import measure_costs
from instrument import place
from instrument.writing.session import Session

TOTALS, SPANS = ".totals", ".spans"
UNLIMITED = 1 << 62


def path_in(session: Session, name: str, suffix: str) -> str:
    return os.path.join(session.directory or "", f"{session.id}-{name}{suffix}")


def scratch_journal(tracing: bool = False) -> Journal:
    """A journal that nobody reads, for when only observers listen."""
    return Journal(
        -1, -1, tracing=tracing, max_bytes=UNLIMITED, info=b"{}", first_id=_first_id(), steps={}
    )


def open_journal(sessions: Sequence[Session], steps: dict[str, StepCount]) -> tuple[str, Journal]:
    """The name and the writer of this process's journal for `sessions`. It never fails for I/O."""
    tracers = [session for session in sessions if session.options.mode == "trace"]
    limits = [session.options.max_bytes or UNLIMITED for session in tracers]

    def make(totals_fd: int, spans_fd: int, size: int = 0) -> Journal:
        return Journal(
            totals_fd,
            spans_fd,
            tracing=bool(tracers),
            max_bytes=min(max(limits, default=UNLIMITED), UNLIMITED),
            info=b"" if size else _info(sessions),  # a file that is resumed has it
            first_id=_first_id(),
            steps=steps,
            size=size,
        )

    stem = f"{_digest(*sorted(session.id for session in sessions))}-{_role()}"
    # The files live where a crash or a clean-up is least likely to lose them.
    for home in sorted(sessions, key=lambda s: (not s.kept, s.options.mode != "trace")):
        if home.directory is None:
            continue
        try:
            name, journal = _claim(home, stem, make, bool(tracers))
        except OSError as error:
            home.warn_of_disk(error)
            continue
        for session in sessions:
            if len(sessions) > 1 and place.worker() is not None and not session.knows_all_rings:
                _inherit_rings(session)
            _share(home, session, name)
        return name, journal
    return f"{stem}-{os.urandom(4).hex()}", make(-1, -1)


def is_on_disk(session: Session, name: str, journal: Journal) -> bool:
    """Can `session` do without the writer, and read the journal from its directory?"""
    return (
        session.directory is not None
        and not journal.error
        and os.path.exists(path_in(session, name, TOTALS))
    )


def settle(session: Session) -> None:
    """Replace links to other file systems with copies, so that the directory stands alone."""
    import shutil

    with contextlib.suppress(OSError):
        for entry in list(os.scandir(session.directory)) if session.directory else ():
            if entry.name.startswith(session.id) and entry.is_symlink():
                shutil.copyfile(entry.path, entry.path + ".new")
                os.replace(entry.path + ".new", entry.path)


def _claim(
    home: Session, stem: str, make: Callable[[int, int, int], Journal], tracing: bool
) -> tuple[str, Journal]:
    """Take over the first journal that no live process holds, or else start one."""
    for number in itertools.count():
        name = f"{stem}-{number}"
        totals, spans = path_in(home, name, TOTALS), path_in(home, name, SPANS)
        # A new file gets its name once it is whole, so that a reader never finds it torn.
        resumed = os.path.lexists(totals)
        opened = totals if resumed else f"{totals}.{os.getpid()}.new"
        fd = _open(opened)
        try:
            if not _lock(fd, resumed):
                continue
            size = os.fstat(fd).st_size if resumed else 0
            spans_fd = _open(spans) if tracing else -1
            journal = make(os.dup(fd), spans_fd, size)
            if not resumed and not journal.error:
                _publish(opened, totals)
            return name, journal
        except (FileExistsError, ValueError):  # another process was first, or the file is damaged
            continue
        finally:
            os.close(fd)
            if not resumed:
                with contextlib.suppress(OSError):
                    os.unlink(opened)
    raise AssertionError("unreachable")


def _open(path: str) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


def _lock(fd: int, resumed: bool) -> bool:
    """The lock says that the writer is alive: the system drops it however the writer ends."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # where there are no locks, no file can be known to be free
        return not resumed and error.errno != errno.EWOULDBLOCK
    return True


def _publish(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except FileExistsError:
        raise
    except OSError:  # no hard links here: claim the name first
        os.close(os.open(target, os.O_CREAT | os.O_EXCL, 0o600))
        os.replace(source, target)


def _share(home: Session, session: Session, name: str) -> None:
    if session.directory is None:
        return
    try:
        for suffix in (SPANS, TOTALS) if session.options.mode == "trace" else (TOTALS,):
            source, target = path_in(home, name, suffix), path_in(session, name, suffix)
            if session is home or not os.path.exists(source):
                continue
            with contextlib.suppress(FileNotFoundError):
                os.unlink(target)
            try:
                os.link(source, target)
            except OSError:
                os.symlink(source, target)
        _trim(session, name)
    except OSError as error:
        session.warn_of_disk(error)


def _trim(session: Session, name: str) -> None:
    """Drop the oldest rings that inner profiles left in an outer one, down to its `max_bytes`."""
    if session.options.mode != "trace" or session.options.max_bytes is None:
        return
    path = path_in(session, name, SPANS)
    if path not in session.rings:
        session.rings[path] = 0
    for earlier in list(session.rings)[-2:]:  # the others have not grown since they were measured
        with contextlib.suppress(FileNotFoundError):
            session.rings[earlier] = os.stat(earlier).st_size
    excess = sum(session.rings.values()) - session.options.max_bytes
    for oldest in list(session.rings):
        if excess <= 0:
            break
        if not any(path_in(session, held, SPANS) == oldest for held in (name, *session.journals)):
            excess -= session.rings.pop(oldest)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(oldest)


def _inherit_rings(session: Session) -> None:
    """Let `_trim` count what the workers before this one left, or each would add its own."""
    session.knows_all_rings = True
    ours = re.compile(rf"{re.escape(session.id)}-\w+-{_role()}-\d+{re.escape(SPANS)}")
    with contextlib.suppress(OSError):
        found = [e for e in os.scandir(session.directory or "") if ours.fullmatch(e.name)]
        for entry in sorted(found, key=lambda entry: entry.stat().st_mtime_ns):
            with open(entry.path.removesuffix(SPANS) + TOTALS, "rb") as totals:
                if _lock(totals.fileno(), resumed=True):
                    session.rings[entry.path] = entry.stat().st_size


def _role() -> str:
    """Only a process in the same role takes over a journal, as its totals carry that role."""
    rank, worker = place.rank(), place.worker()
    return "".join(
        (
            _digest(os.uname().nodename)[:6],
            "" if rank is None else f"-r{rank.number}",
            "" if worker is None else f"-w{worker}",
        )
    )


def _digest(*words: str) -> str:
    text = " ".join(words).encode(errors="replace")
    return f"{zlib.crc32(text):08x}{zlib.crc32(text[::-1]):08x}"


def _first_id() -> int:
    """Ids count up from a random point, which makes them unique with no coordination."""
    return (1 << 40) + (int.from_bytes(os.urandom(8), "little") >> 2)


@functools.cache
def _costs() -> tuple[int, int]:
    return measure_costs(scratch_journal(tracing=True))


def _info(sessions: Sequence[Session]) -> bytes:
    span_ns, stretch_ns = _costs()
    info = {
        "host": os.uname().nodename,
        "worker": place.worker(),
        "cores": place.cores(),
        "span_cost_ns": span_ns,
        "stretch_cost_ns": stretch_ns,
        "profiles": {session.id: session.options._asdict() for session in sessions},
    }
    return json.dumps(info).encode()
