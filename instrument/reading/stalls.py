"""Where a process stands, and its threads that make no progress. Parquet files keep these."""

from __future__ import annotations

from typing import NamedTuple

RUNNING, FINISHED, FAILED, INTERRUPTED = "running", "finished", "failed", "interrupted"
KILLED = "killed"  # or it crashed, or called `os._exit`


class Place(NamedTuple):
    file: str
    function: str
    line: int
    is_the_programs: bool = False
    text: str = ""


class Retry(NamedTuple):
    place: Place  # the line that fails, in the function that catches the error
    error: str
    message: str


class Stall(NamedTuple):
    tid: int
    thread: str
    is_main: bool
    is_background: bool  # it works for a loop elsewhere
    since_ns: int
    ns: int  # up to now, or to the last look if it is over
    stack: list[Place]  # the innermost first
    sites: list[str]  # its spans that have not returned, the outermost first
    in_a_stage: bool = False
    was_cut_short: bool = False  # by an exception
    was_interrupted: bool = False  # that exception was no error, but Ctrl-C or an exit
    inner_site: str | None = None  # calls of this, within those, still return
    item: int | None = None
    sample: str | None = None
    sample_is_earlier: bool = False  # the stage names a sample only as it yields it
    is_busy: bool | None = None
    is_still: bool = False  # at the same instruction in the latest looks
    holds_gil: bool = False
    retry: Retry | None = None


class Standing(NamedTuple):
    state: str
    last_ns: int  # when a call of an outermost stage last began or ended; 0 for never
    stalls: list[Stall]
