"""The command's side of a throwaway run: it hears the results, guards files and ends the run."""

from __future__ import annotations

import contextlib
import os
import threading
from typing import Any

from instrument.tuning import channel
from instrument.tuning.guard import kernel
from instrument.tuning.guard.files import Change, Files

# These free shared memory and semaphores once the others have gone, and then end by themselves.
_CLEANERS = ("torch_shm_manager", "multiprocessing.resource_tracker")


class Throwaway:
    """Covers the programs that the main thread starts with `environment`."""

    def __init__(self, folder: str, seconds: float, files: Files) -> None:
        import psutil

        self.files, self._lock, self._process = files, threading.RLock(), psutil.Process()
        self.result: dict[str, Any] | None = None  # the latest
        self.objection: str | None = None  # what the program was about to do to a file
        self.was_stopped = False
        self._cleaners: list[Any] = []
        address = os.path.join(folder, "socket")
        channel.listen(address, self._hear)
        self.sees_all_code = kernel.watch_children(self._permits)
        self.environment = {
            channel.ADDRESS: address,
            channel.SECONDS: str(seconds),
            channel.AUDITS: "" if self.sees_all_code else "1",
        }

    def _hear(self, subject: str, content: Any) -> bool:
        if subject == "change":
            return self._permits(Change(*content))
        if subject == "result":
            self.result = content
        else:
            self._stop()
        return not self.was_stopped

    def _permits(self, change: Change) -> bool:
        with self._lock:
            if (objection := self.files.objection(change)) and not self.was_stopped:
                self.objection = objection
                self._stop()
            return objection is None

    def _stop(self) -> None:
        """By a signal that no handler sees, as a handler or a `finally` may save a checkpoint."""
        import psutil

        with self._lock:
            self.was_stopped = True
            seen, frozen = set[psutil.Process](), []
            # All are frozen first, or a launcher would report its ranks' ends or start new ones.
            while new := [p for p in self._process.children(recursive=True) if p not in seen]:
                seen.update(new)
                for process in new:
                    with contextlib.suppress(psutil.Error):
                        if any(name in " ".join(process.cmdline()) for name in _CLEANERS):
                            self._cleaners.append(process)
                        else:
                            process.suspend()
                            frozen.append(process)
            for process in frozen:
                with contextlib.suppress(psutil.Error):
                    process.kill()

    def clean_up(self) -> None:
        import psutil

        with self._lock:  # until all are stopped
            cleaners = self._cleaners
        psutil.wait_procs(cleaners, timeout=2)
        with self._lock:
            self.files.remove_temporary()
