"""Which profiles are open, and the answer to the core's question: what is this thread to record?"""

from __future__ import annotations

import importlib
import os
import sys
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from _native.journal import tally_rows
from _native.journal.writer import MAX_NAMES, Journal, StepCount
from _native.recording import offcpu, recorder
from _native.system import changes
from _native.system.locking import BoundedWait, CollectionPause, HeldUp
from instrument.base import hooks, topology
from instrument.base.import_hooks import if_loaded
from instrument.base.warning import describe, warn_once
from instrument.writing import bounds, files, inheritance, observers
from instrument.writing.listener import Listener
from instrument.writing.session import Session


class Carried(NamedTuple):
    """What belongs to one thread, on loan to another through `propagate`."""

    sessions: frozenset[str]
    observers: tuple[observers.Observer, ...]


class _Writer(NamedTuple):
    name: str
    journal: Journal
    sessions: tuple[Session, ...]


class _OwnThread(threading.local):
    sessions: frozenset[str] = frozenset()  # opened here with threads="current"


_WATCHING = "instrument.writing.watching"  # loaded with the first journal
_watch, _forget = if_loaded(_WATCHING, "watch"), if_loaded(_WATCHING, "forget")
_note_stop, _pause = if_loaded(_WATCHING, "note_stop"), if_loaded(_WATCHING, "pause")

_lock = threading.RLock()
_lock_if_free = BoundedWait(_lock)  # for what any thread may come to
_uncollected = CollectionPause()  # under the lock, for the work that allocates much
_own: list[Session] = []
_inherited: dict[str, Session] = {}
_own_thread = _OwnThread()
_writers: dict[frozenset[str], _Writer] = {}
# Spans that are still open keep a retired journal alive, and with it the lock on its file.
_lingering: dict[frozenset[str], tuple[str, weakref.ref[Journal]]] = {}
_steps: dict[str, StepCount] = {}
_caught_up_at = 0


def start(session: Session) -> None:
    with _lock, _uncollected:
        _own.append(session)
        if session.options.threads == "current":
            _own_thread.sessions |= {session.id}
        _announce()
        # Open the files now, so that the directory loads and any warning comes at this line.
        resolve(None)


def stop(session: Session) -> None:
    with _lock, _uncollected:
        if session in _own:
            for writer in list(_writers.values()):
                if session in writer.sessions:
                    _note_stop(writer.journal)
            _own.remove(session)
            _own_thread.sessions -= {session.id}
            _announce()
            files.settle(session)
            for each in (session, *_own, *_inherited.values()):
                bounds.trim(each)


def active() -> list[Session]:
    """The sessions that this process records for, its ancestors' among them."""
    catch_up()
    return [*_inherited.values(), *_own]


def covering(carried: Carried | None) -> list[Session]:
    """The sessions that record this thread."""
    mine = _own_thread.sessions | (carried.sessions if carried else frozenset())
    return [s for s in active() if s.options.threads == "all" or s.id in mine]


def to_carry(carried: Carried | None) -> Carried | None:
    sessions = _own_thread.sessions | (carried.sessions if carried else frozenset())
    local = observers.of_this_thread(carried.observers if carried else ())
    return Carried(sessions, local) if sessions or local else None


def journal_of(sessions: list[Session]) -> Journal:
    audience = frozenset(session.id for session in sessions)
    with _lock:
        if audience not in _writers:
            name, lingering = _lingering.pop(audience, ("", lambda: None))
            journal = lingering()
            if journal is None:
                name, journal = (
                    files.open_journal(sessions, _steps)
                    if sessions
                    else ("", files.scratch_journal())
                )
            _writers[audience] = _Writer(name, journal, tuple(sessions))
            importlib.import_module(_WATCHING).note_start(journal)
            for session in sessions:
                session.journals[name] = journal
                if len(sessions) > 1 or not session.inherited:
                    bounds.trim(session, name)
            _inspect(_writers[audience])
        return _writers[audience].journal


def resolve(carried: Carried | None) -> tuple[Journal | None, Listener | None, bool]:
    """This thread's journal and listener, and whether it only works for a loop elsewhere."""
    with _lock_if_free:
        sessions = covering(carried)
        listener = Listener.of(sessions, observers.listening(carried.observers if carried else ()))
        journal = journal_of(sessions) if sessions or listener else None
        writer = _writers.get(frozenset(session.id for session in sessions))
        _watch(writer.name if writer else "", writer.sessions if writer else (), _leave)
    return journal, listener, topology.worker() is not None


def catch_up() -> None:
    """Act on every change that has been announced."""
    global _caught_up_at, _inherited
    with suppress(HeldUp), _lock_if_free:
        count = changes.count()
        if count == _caught_up_at:
            return
        _inherited = {
            posted["id"]: _inherited.get(posted["id"]) or Session.from_json(posted)
            for posted in inheritance.inherited()
        }
        sessions = [*_inherited.values(), *_own]
        open_ids = {session.id for session in sessions}
        for audience, writer in list(_writers.items()):
            _inspect(writer)
            if not (audience <= open_ids and (audience or observers.exist())):
                _retire(audience)
        if not sessions:
            _steps.clear()
        offcpu.set_switch_interval(sys.getswitchinterval())
        _caught_up_at = count
        for callback in hooks.sessions_changed:
            callback(sessions)
        if not sessions and not observers.exist():
            changes.idle_at(count)


def _announce() -> None:
    inheritance.post([session.to_json() for session in _own if session.options.threads == "all"])
    changes.announce()
    catch_up()


def update_rank() -> None:
    """The process group may be set up after recording has begun."""
    if (rank := topology.rank()) is not None:
        for writer in list(_writers.values()):
            writer.journal.set_rank(rank.number)


def put_tally(name: str, numbers: Sequence[int]) -> None:
    """In each open journal, whichever thread calls."""
    for writer in list(_writers.values()):
        tally_rows.put_in_process(writer.journal, name, numbers)


def _leave() -> None:
    """This process ends in an orderly way, while its ancestors may go on recording."""
    for writer in list(_writers.values()):
        _note_stop(writer.journal)
    _pause()


def _inspect(writer: _Writer) -> None:
    update_rank()
    for session in writer.sessions:
        if writer.journal.error:
            session.warn_of_disk(OSError(writer.journal.error, os.strerror(writer.journal.error)))
        if writer.journal.overflowed:
            session.warn_once(
                "names",
                f"this profile has reached its limit of distinct names ({MAX_NAMES:,} for user "
                "spans); new ones are counted as '(other)'. Put what varies in `args` or `tags`.",
            )


def _retire(audience: frozenset[str]) -> None:
    writer = _writers.pop(audience, None)
    if writer is None:
        return
    recorder.forget(writer.journal)
    _forget(writer.name, writer.sessions)
    for session in writer.sessions:
        if files.is_on_disk(session, writer.name, writer.journal):
            session.journals.pop(writer.name, None)
    gone = weakref.ref(writer.journal, lambda _, pop=_lingering.pop: pop(audience, None))  # type: ignore[misc]
    _lingering[audience] = (writer.name, gone)


def after_fork() -> None:
    """The parent's profiles go on in the child, as an ancestor's, in journals of its own."""
    global _lock, _lock_if_free, _uncollected, _caught_up_at
    _uncollected.end()
    _lock = threading.RLock()
    _lock_if_free, _uncollected = BoundedWait(_lock), CollectionPause()
    for session in [*_own, *_inherited.values()]:
        session.journals.clear()
    recorder.after_fork()
    for state in (_own, _inherited, _writers, _lingering, _steps):
        state.clear()
    _caught_up_at = 0
    changes.idle_at(0)


def stop_all() -> None:
    """Spans made while the interpreter is taken apart are not recorded."""
    observers.clear_observers()
    for session in list(_own):
        stop(session)
    _leave()


def warn_of_lost_span(error: Exception) -> None:
    warn_once(("failed", type(error)), f"a span was not recorded: {describe(error)}")


def warn_of_key_error(stage: str, error: Exception) -> None:
    warn_once(("key", stage), f"the key function of {stage} raised {describe(error)}")
