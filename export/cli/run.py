"""`pipespan run`."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import signal
import sys

import click

from export.cli import startup
from export.cli.finish import finish
from export.cli.messages import explain, say, warnings_as_lines
from export.cli.supervisor import exit_as, supervise
from instrument import adapters, autostart


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option(
    "-o",
    "--output",
    "directory",
    metavar="DIR",
    envvar=autostart.DIRECTORY,
    default=".",
    help="Where the run and its Parquet file go. By default, the working directory.",
)
@click.option("--mode", type=click.Choice(["trace", "summary"]), help="summary keeps totals only.")
@click.option(
    "--max-bytes", type=click.IntRange(min=1), metavar="N", help="The journal's size, a process."
)
@click.option(
    "--check-gpu/--no-check-gpu",
    default=None,
    callback=lambda context, option, wanted: None if wanted is None else str(int(wanted)),
    help="Count only waits in which the device is idle, as by default.",
)
@click.option(
    "--no-sample-lines", "sample_lines", flag_value="0", default=None, help="Time no lines."
)
@click.option(
    "--with-lines", flag_value="1", default=None, help="Time every line, with line_profiler."
)
@click.option("-m", "is_module", is_flag=True, help="PROGRAM is a module, as with python -m.")
@click.argument("program")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def command(
    directory: str,
    mode: str | None,
    max_bytes: int | None,
    is_module: bool,
    program: str,
    args: tuple[str, ...],
    **switches: str | None,
) -> None:
    """Record a program and its workers, and report on it.

    PROGRAM is a Python script, or a command that starts Python, such as torchrun. All that follows
    it is its own. The report goes to stderr, and the exit status is the program's.
    """
    start = [sys.executable, "-m", program] if is_module else command_for(program)
    given = {autostart.MODE: mode, autostart.MAX_BYTES: max_bytes}
    given |= {autostart.SWITCHES[option]: value for option, value in switches.items()}
    for name, value in given.items():
        if value is not None:
            os.environ[name] = str(value)
    adapters.check(autostart.options())  # better refused now than after a day's training
    folder = autostart.open_run(directory)
    os.environ["_PIPESPAN_FIRST"] = "1"  # later Pythons wait until they have something to record
    # pipespan.pth does the same, but only for the Python that it is installed in.
    paths = [os.path.dirname(startup.__file__), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if os.isatty(2):
        say(f"recording into {folder}")

    try:
        status = supervise([*start, *args])
    except OSError:
        with contextlib.suppress(OSError):
            os.rmdir(folder)
        raise
    try:
        if status < 0:
            say(f"the program was ended by signal {-status} ({signal.strsignal(-status)})")
        with warnings_as_lines():
            finish(folder)
    except KeyboardInterrupt:
        say(f"interrupted; `pipespan report` and `pipespan export` can still read {folder}")
    except Exception as error:  # the status stays the program's
        say(explain(error))
    exit_as(status)


def command_for(program: str) -> list[str]:
    if not program.endswith(".py"):
        # The environment's own commands are found even if it has not been activated.
        found = shutil.which(program) or shutil.which(program, path=os.path.dirname(sys.executable))
        if found is not None:
            return [found]
    if program != "-" and not os.path.exists(program):
        raise FileNotFoundError(errno.ENOENT, "No such script or command", program)
    return [sys.executable, program]
