"""`pipespan tune`."""

from __future__ import annotations

import json
import math
import os
import sys
import tempfile
import time

import click

from export.cli import startup
from export.cli.messages import say
from export.cli.run import command_for
from export.cli.supervisor import exit_as, supervise
from instrument import autostart
from instrument.base import topology
from instrument.base.text import printable
from instrument.tuning.guard.files import Files
from instrument.tuning.throwaway import Throwaway

_LONGEST_FOLDER = 70  # a socket's path has about 100 bytes
_NAMED = 5  # of the new files


@click.command("tune", context_settings={"allow_interspersed_args": False})
@click.option(
    "--seconds",
    type=click.FloatRange(min=0, min_open=True),
    default=30,
    show_default=True,
    help="The time for all trials.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the result and the trials as JSON.")
@click.option(
    "--may-change",
    multiple=True,
    metavar="PATH",
    help="An existing file or folder that the script may change, such as its log. Repeatable.",
)
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as with python -m.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def command(
    seconds: float,
    as_json: bool,
    may_change: tuple[str, ...],
    is_module: bool,
    script: str,
    args: tuple[str, ...],
) -> None:
    """Find the best settings for a script's DataLoader.

    SCRIPT trains with its loader as it is and with other settings in turn, and is then stopped.
    It may also be a command that starts Python, such as torchrun. All that follows it is its own.
    """
    if not math.isfinite(seconds):
        raise ValueError(f"--seconds must be a finite number, not {seconds}")
    start = [sys.executable, "-m", script] if is_module else command_for(script)
    rank = topology.rank()  # a launcher may have started this command for each rank
    files = Files(may_change, time.time() if rank else None)
    is_short = len(os.fsencode(tempfile.gettempdir())) < _LONGEST_FOLDER
    with tempfile.TemporaryDirectory(dir=None if is_short else "/tmp") as folder:
        run = Throwaway(folder, seconds, files)
        _announce(run, script)
        status = _supervise(run, [*start, *args])
        run.clean_up()
    new_files = run.files.left_behind()
    if new_files:
        more = f" and {len(new_files) - _NAMED} more" if new_files[_NAMED:] else ""
        say(f"the throwaway run has left {', '.join(new_files[:_NAMED])}{more}")
    if status and not run.was_stopped:
        exit_as(status)
    stopped = run.objection and (
        f"{script} was stopped, as it was about to {run.objection}. Give it another place for its"
        " output, or allow that with --may-change"
    )
    if run.result is None:
        raise ValueError(stopped or f"{script} has ended without iterating over a DataLoader")
    if stopped and not run.result["trials"]:
        raise ValueError(stopped)
    if stopped:
        say(stopped)
    elif not run.was_stopped:
        say(f"{script} has ended before the trials did")
    if rank is None or not rank.number:
        text = "\n".join(map(printable, run.result.pop("text").splitlines()))
        result = run.result | {"stopped_before": run.objection, "new_files": new_files}
        click.echo(json.dumps(result, indent=2) if as_json else text)


def _announce(run: Throwaway, script: str) -> None:
    say(
        f"this is a throwaway run: {script} trains while its loader is varied, so keep nothing that"
        " it saves. It is stopped before it changes an existing file"
    )
    if not run.sees_all_code:
        say(
            "on this system, that covers only what Python, torch.save and safetensors write, and"
            " not other compiled code or other programs"
        )


def _supervise(run: Throwaway, argv: list[str]) -> int:
    paths = [os.path.dirname(startup.__file__), os.environ.get("PYTHONPATH")]
    os.environ.update(run.environment, PYTHONPATH=os.pathsep.join(filter(None, paths)))
    os.environ.pop(autostart.DIRECTORY, None)  # recording would be timed too
    output = os.dup(1)
    os.dup2(2, 1)  # what the script prints is no part of the result
    try:
        return supervise(argv)
    finally:
        os.dup2(output, 1)
