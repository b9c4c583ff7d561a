"""Records a program that never asked for it, because PIPESPAN_DIR is set.

A run is a folder in that directory. Whoever makes it reports at the end, and the Python processes
below learn from the environment that they only have to record.
"""

from __future__ import annotations

import atexit
import os
import sys
import time
from importlib.machinery import PathFinder
from typing import Any

from instrument.base import after_exit, locations, topology
from instrument.base.warning import warn
from instrument.profiles import Profile
from instrument.stage import digest
from instrument.writing import inheritance
from instrument.writing.options import DEFAULT_MAX_BYTES, Options

DIRECTORY, MODE, MAX_BYTES = "PIPESPAN_DIR", "PIPESPAN_MODE", "PIPESPAN_MAX_BYTES"
# The options that are on or off:
SWITCHES = {
    "check_gpu": "PIPESPAN_CHECK_GPU",
    "sample_lines": "PIPESPAN_SAMPLE_LINES",
    "with_lines": "PIPESPAN_WITH_LINES",
}
_RUN = "_PIPESPAN_RUN"  # "pid:folder" of the process that reports

_profile: Profile | None = None


def options() -> Options:
    """What the environment asks for. Raises ValueError."""
    mode, limit = os.environ.get(MODE) or "trace", os.environ.get(MAX_BYTES)
    if mode not in ("trace", "summary"):
        raise ValueError(f"{MODE} must be 'trace' or 'summary', not {mode!r}")
    if limit and not (limit.isdecimal() and int(limit) > 0):
        raise ValueError(f"{MAX_BYTES} must be a positive whole number, not {limit!r}")
    switches: dict[str, Any] = {}
    for option, variable in SWITCHES.items():
        if value := os.environ.get(variable):
            if value not in ("0", "1"):
                raise ValueError(f"{variable} must be 0 or 1, not {value!r}")
            switches[option] = value == "1"
    return Options(mode=mode, max_bytes=int(limit or DEFAULT_MAX_BYTES), **switches)


def open_run(directory: str) -> str:
    """Make a run's folder in `directory`, and have this process's descendants record into it."""
    directory, rank = os.path.abspath(directory), topology.rank()
    suffix = "" if rank is None else f"-rank{rank.number}"
    name = f"pipespan-{time.strftime('%Y%m%d-%H%M%S')}{suffix}-{os.urandom(3).hex()}"
    folder = os.path.join(directory, name)
    os.makedirs(directory, exist_ok=True)
    os.mkdir(folder, mode=0o700)
    os.environ.update({DIRECTORY: directory, _RUN: f"{os.getpid()}:{folder}"})
    return folder


def start(report: list[str], is_a_child: bool = False) -> None:
    """Called before there is anything to record. At the end, `report` is run on the folder."""
    global _profile
    if _profile is not None or _serves_multiprocessing():
        return
    wanted, folder = options(), _run_above()
    if folder is None:
        folder = open_run(os.environ[DIRECTORY])
        after_exit.run_after_exit([*report, folder])
    # Not `instrument.enable()`, or the program's own `disable()` could stop it.
    _profile = Profile(directory=folder, **wanted._asdict())
    if is_a_child and topology.rank() is None:
        _profile._shared_id = digest(folder, wanted, size=6)  # the program may start thousands
    _profile.enable()
    atexit.register(_profile.disable)  # before the report
    atexit.register(_name_a_clash)


def _name_a_clash() -> None:
    """The program may have put a module of its own on the path after ours was imported."""
    for name in ("instrument", "_native"):
        spec = PathFinder.find_spec(name)
        ours = os.path.realpath(os.path.join(locations.ROOT, name, "__init__.py"))
        if spec and spec.has_location and os.path.realpath(str(spec.origin)) != ours:
            warn(f"the program's own {spec.origin} was hidden by pipespan's `{name}`")


def _run_above() -> str | None:
    pid, _, folder = os.environ.get(_RUN, "").partition(":")
    # With the same pid, this process has replaced the one that made the run, and so ended it.
    if pid != str(os.getpid()) and os.path.dirname(folder) == os.environ[DIRECTORY]:
        return folder
    return None


def _serves_multiprocessing() -> bool:
    """Its workers inherit their parent's profile, and its servers run nothing of the user's."""
    return "-c" in sys.orig_argv and any(
        f"from multiprocessing.{module} import " in argument
        for argument in sys.orig_argv
        for module in ("spawn", "forkserver", "resource_tracker")
    )


def yield_to_parent() -> None:
    """A worker with another command line, such as joblib's, turns out to inherit as well."""
    if _profile is not None and any(
        session["directory"] == _profile.directory for session in inheritance.inherited()
    ):
        _profile.disable()
