"""A journal's files.

A process keeps one journal for each set of profiles that are open together, and links its files
into the directory of each. So a span is written once, and a profile is just its directory.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import itertools
import json
import os
import zlib
from collections.abc import Callable, Sequence

from _native.journal.writer import Journal, StepCount
from _native.recording.recorder import measure_costs
from _native.system.descriptors import Descriptor
from instrument.base import machine, owners, topology
from instrument.writing.session import Session

TOTALS, SPANS, OWNER = ".totals", ".spans", ".owner"
LOOKS = ".looks.old", ".looks"  # at threads that made no progress, the older first
UNLIMITED = 1 << 62


def path_in(session: Session, name: str, suffix: str) -> str:
    return os.path.join(session.directory or "", f"{session.id}-{name}{suffix}")


def scratch_journal(tracing: bool = False) -> Journal:
    """A journal that nobody reads, for when only observers listen."""
    return Journal(
        None, None, tracing=tracing, max_bytes=UNLIMITED, info=b"{}", first_id=_first_id(), steps={}
    )


def open_journal(sessions: Sequence[Session], steps: dict[str, StepCount]) -> tuple[str, Journal]:
    """The name and the writer of this process's journal for `sessions`. It never fails for I/O."""
    tracers = [session for session in sessions if session.options.mode == "trace"]
    limits = [session.options.max_bytes or UNLIMITED for session in tracers]

    def make(totals: Descriptor | None, spans: Descriptor | None, size: int) -> Journal:
        journal = Journal(
            totals,
            spans,
            tracing=bool(tracers),
            max_bytes=min(max(limits, default=UNLIMITED), UNLIMITED),
            info=b"" if size else _info(sessions),  # a file that is resumed has it
            first_id=_first_id(),
            steps=steps,
            size=size,
        )
        journal.samples_lines = all(
            each.options.sample_lines and not each.options.with_lines for each in sessions
        )
        return journal

    stem = f"{_digest(*sorted(session.id for session in sessions))}-{role()}"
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
            _share(home, session, name)
        return name, journal
    return f"{stem}-{os.urandom(4).hex()}", make(None, None, 0)


def is_only_for(session: Session, name: str) -> bool:
    return name.startswith((_digest(session.id), _digest(session.id, "earlier")))


def journal_of_earlier_totals(session: Session) -> Journal:
    """Where the totals of this process's oldest journals go, when they have to make room."""

    def make(totals: Descriptor, spans: None, size: int) -> Journal:
        return Journal(
            totals,
            spans,
            tracing=False,
            max_bytes=min(session.options.max_bytes or UNLIMITED, UNLIMITED),
            info=b"" if size else _info([session]),
            first_id=_first_id(),
            steps={},
            size=size,
        )

    return _claim(session, f"{_digest(session.id, 'earlier')}-{role()}", make, False)[1]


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

    from instrument.base.drafts import atomic

    with contextlib.suppress(OSError):
        for entry in list(os.scandir(session.directory)) if session.directory else ():
            if entry.name.startswith(session.id) and entry.is_symlink():
                with (
                    open(entry.path, "rb") as linked,
                    atomic(entry.path, 0o600, through_link=False) as copy,
                ):
                    shutil.copyfileobj(linked, copy)


def _claim(
    home: Session, stem: str, make: Callable[..., Journal], tracing: bool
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
            if not lock(fd, totals):
                continue
            size = os.fstat(fd).st_size if resumed else 0
            ring = Descriptor(_open(spans), spans) if tracing else None
            journal = make(Descriptor(os.dup(fd), totals), ring, size)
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


def lock(fd: int, path: str) -> bool:
    """The lock says that the writer is alive: the system drops it however the writer ends."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in owners.NO_FLOCK:
            raise
        return owners.take(path + OWNER, from_this_process=True)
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
                if os.path.samefile(source, target):  # linking anew would hide it from a reader
                    continue
            with contextlib.suppress(FileNotFoundError):
                os.unlink(target)
            try:
                os.link(source, target)
            except OSError:
                os.symlink(source, target)
    except OSError as error:
        session.warn_of_disk(error)


def role() -> str:
    """Only a process in the same role takes over a journal, as its totals carry that role."""
    rank, worker = topology.rank(), topology.worker()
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
        "worker": topology.worker(),
        "cores": machine.cores(),
        "cpus": machine.allowed_cores(),
        "local_ranks": machine.ranks_on_these_cores(),
        "span_cost_ns": span_ns,
        "stretch_cost_ns": stretch_ns,
        "profiles": {session.id: session.options._asdict() for session in sessions},
    }
    return json.dumps(info).encode()
