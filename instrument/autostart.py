"""Records a program that never asked for it, because PIPESPAN_DIR is set.

A run is a folder in that directory. Whoever makes it reports at the end, and the Python processes
below learn from the environment that they only have to record.
"""

from __future__ import annotations

import atexit
import os
import sys
import time

from instrument import launcher, place
from instrument.profiles import Profile
from instrument.writing import family
from instrument.writing.options import DEFAULT_MAX_BYTES, Options

DIRECTORY, MODE, MAX_BYTES = "PIPESPAN_DIR", "PIPESPAN_MODE", "PIPESPAN_MAX_BYTES"
_RUN = "_PIPESPAN_RUN"  # "pid:folder" of the process that reports

_profile: Profile | None = None


def options() -> Options:
    """What the environment asks for. Raises ValueError."""
    mode, limit = os.environ.get(MODE) or "trace", os.environ.get(MAX_BYTES)
    if mode not in ("trace", "summary"):
        raise ValueError(f"{MODE} must be 'trace' or 'summary', not {mode!r}")
    if limit and not (limit.isdecimal() and int(limit) > 0):
        raise ValueError(f"{MAX_BYTES} must be a positive whole number, not {limit!r}")
    return Options(mode=mode, max_bytes=int(limit or DEFAULT_MAX_BYTES))


def open_run(directory: str) -> str:
    """Make a run's folder in `directory`, and have this process's descendants record into it."""
    directory, rank = os.path.abspath(directory), place.rank()
    suffix = "" if rank is None else f"-rank{rank.number}"
    name = f"pipespan-{time.strftime('%Y%m%d-%H%M%S')}{suffix}-{os.urandom(3).hex()}"
    folder = os.path.join(directory, name)
    os.makedirs(directory, mode=0o700, exist_ok=True)
    os.mkdir(folder, mode=0o700)
    os.environ.update({DIRECTORY: directory, _RUN: f"{os.getpid()}:{folder}"})
    return folder


def start() -> None:
    """Called as the interpreter starts, before the program's first line."""
    global _profile
    if _profile is not None or launcher.is_command(sys.argv[0]) or _serves_multiprocessing():
        return
    wanted, folder = options(), _run_above()
    if folder is None:
        folder = open_run(os.environ[DIRECTORY])
        launcher.launch_at_end("finish", folder)
    # Not `instrument.enable()`, or the program's own `disable()` could stop it.
    _profile = Profile(directory=folder, mode=wanted.mode, max_bytes=wanted.max_bytes).enable()
    atexit.register(_profile.disable)  # before the report
    family.on_joined.append(_yield_to_parent)


def _run_above() -> str | None:
    pid, _, folder = os.environ.get(_RUN, "").partition(":")
    # With the same pid, this process has replaced the one that made the run, and so ended it.
    if pid != str(os.getpid()) and os.path.dirname(folder) == os.environ[DIRECTORY]:
        return folder
    return None


def _serves_multiprocessing() -> bool:
    """Its workers inherit their parent's profile, and its servers run nothing of the user's."""
    return sys.argv[0] == "-c" and any(
        f"from multiprocessing.{module} import " in argument
        for argument in sys.orig_argv
        for module in ("spawn", "forkserver", "resource_tracker")
    )


def _yield_to_parent() -> None:
    """A worker with another command line, such as joblib's, turns out to inherit as well."""
    if _profile is not None and any(
        session["directory"] == _profile.directory for session in family.inherited()
    ):
        _profile.disable()
