"""The recording side of one profile: an id, its options and its run directory."""

from __future__ import annotations

import contextlib
import os
import sys
import weakref
from typing import TYPE_CHECKING, Any

from _native.system.clock import now_ns
from _native.system.errors import pass_on_interrupt
from instrument.base.warning import describe, warn
from instrument.writing.lines import LineTimer
from instrument.writing.options import Options

if TYPE_CHECKING:
    from _native.journal.writer import Journal

# A process on another host records each section apart, under the id `<profile>.<section>`.
SECTION_MARK = "."


class Session:
    def __init__(self, id: str, options: Options, directory: str | None, kept: bool) -> None:
        self.id, self.born_ns = id, now_ns()
        self.options = options
        self.directory = directory  # None if it could not be made
        self.kept = kept  # the user named the directory
        self.pid, self.inherited = os.getpid(), False
        self.lines: LineTimer | None = None
        # This process's journals by name: the open ones, and those whose files are incomplete.
        self.journals: dict[str, Journal] = {}
        # The journals in this process's place, oldest first, and those that may have grown since.
        self.sizes: dict[str, int] = {}
        self.growing: set[str] = set()
        self._warned: set[str] = set()

    @classmethod
    def create(
        cls, options: Options, directory: str | os.PathLike[str] | None, id: str | None = None
    ) -> Session:
        import tempfile

        session = cls(id or os.urandom(6).hex(), options, None, kept=directory is not None)
        if options.with_lines:
            session.lines = LineTimer(session.id, session.journals, in_child=False)
        try:
            if directory is None:
                session.directory = tempfile.mkdtemp(prefix="pipespan-")
                _remove_with(session, session.directory)
            else:
                os.makedirs(directory, mode=0o700, exist_ok=True)
                session.directory = os.path.abspath(directory)
        except OSError as error:
            session.warn_of_disk(error)
        return session

    def to_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "options": self.options._asdict(),
            "directory": self.directory,
            "kept": self.kept,
        }

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> Session:
        """A session that an ancestor process opened."""
        session = cls(value["id"], Options(**value["options"]), value["directory"], value["kept"])
        session.inherited = True
        if session.options.with_lines:
            with contextlib.suppress(ImportError):  # on another host
                session.lines = LineTimer(session.id, session.journals, in_child=True)
        return session

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message)

    def warn_of_disk(self, error: OSError) -> None:
        pass_on_interrupt(error)  # a TimeoutError is one
        if self.inherited and not self.kept and isinstance(error, FileNotFoundError):
            return  # the ancestor has just finished with it
        where = f" in {self.directory}" if self.directory else ""
        self.warn_once(
            "disk",
            f"cannot write the journal{where} ({describe(error)}). "
            "Totals go on in memory, and `dropped` counts the spans that are lost.",
        )


def _remove_with(session: Session, directory: str) -> None:
    remove = weakref.finalize(session, _remove, directory, os.getpid())
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.parent_process() is not None:
        from multiprocessing.util import Finalize

        Finalize(session, remove, exitpriority=-100)  # such a child skips atexit


def _remove(directory: str, owner: int) -> None:
    if os.getpid() != owner:
        return
    for _ in range(3):  # a worker may be adding a file just now
        try:
            for name in os.listdir(directory):
                os.unlink(os.path.join(directory, name))
            os.rmdir(directory)
        except OSError:
            continue
        return
