"""On a Ray driver: an inbox for each profile that has sent a task, emptied until it stops."""

from __future__ import annotations

import threading
import time

from ray._private.worker import global_worker

from instrument.adapters.ray.journals import Inbox
from instrument.base.warning import describe
from instrument.writing import registry
from instrument.writing.session import SECTION_MARK, Session

COLLECT_EVERY_S = 0.5

_inboxes: dict[str, Inbox] = {}
_lock = threading.Lock()


def address_of(session: Session) -> str:
    """Where workers are to post. The tasks of a task post straight to its driver."""
    if SECTION_MARK in session.id:
        return session.id
    with _lock:
        if (inbox := _inboxes.get(session.id)) is None:
            inbox = _inboxes[session.id] = Inbox(session, global_worker.gcs_client)
            threading.Thread(target=_keep, args=(inbox,), name="pipespan ray", daemon=True).start()
        return inbox.address


def finish(session: Session) -> None:
    if (inbox := _inboxes.pop(session.id, None)) is not None:
        _collect(inbox, close=True)


def finish_all() -> None:
    for inbox in list(_inboxes.values()):
        finish(inbox.session)


def _keep(inbox: Inbox) -> None:
    """Keeps the store small, and the run directory fit for a live view."""
    time.sleep(COLLECT_EVERY_S)
    while _inboxes.get(inbox.session.id) is inbox:
        if inbox.session in registry.active():
            _collect(inbox, close=False)
        else:  # an ancestor process has stopped it
            finish(inbox.session)
        time.sleep(COLLECT_EVERY_S)


def _collect(inbox: Inbox, close: bool) -> None:
    try:
        inbox.collect(close)
    except Exception as error:
        inbox.session.warn_once("ray", f"Ray workers' spans may be missing: {describe(error)}")


after_fork = _inboxes.clear
