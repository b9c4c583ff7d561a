"""`pipespan tune`."""

from __future__ import annotations

import errno
import json
import os
import sys
import tempfile

import click

from export.cli.supervisor import exit_as, supervise
from instrument.base.locations import ROOT

# Ours are imported before the program's folder is on the path.
_START = (
    "import sys; sys.path[0] = sys.argv.pop(1); "
    "from instrument.tuning.program import main; main(*sys.argv[1:])"
)


@click.command("tune", context_settings={"allow_interspersed_args": False})
@click.option(
    "--seconds",
    type=click.FloatRange(min=0, min_open=True),
    default=30,
    show_default=True,
    help="The time for all trials.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the result and the trials as JSON.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def command(seconds: float, as_json: bool, script: str, args: tuple[str, ...]) -> None:
    """Find the best settings for a script's DataLoader.

    SCRIPT runs for a dozen steps, which shows how long a step takes. It is then stopped, and its
    loader is tried with other settings. All that follows SCRIPT is its own.
    """
    if not os.path.isfile(script):
        raise FileNotFoundError(errno.ENOENT, "No such script", script)
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "result.json")
        output = os.dup(1)
        os.dup2(2, 1)  # what the script prints is no part of the result
        try:
            status = supervise(
                [sys.executable, "-c", _START, ROOT, str(seconds), path, script, *args]
            )
        finally:
            os.dup2(output, 1)
        if not status and not os.path.exists(path):
            raise ValueError(f"{script} has ended without iterating over a DataLoader")
        if not status:
            with open(path) as file:
                result = json.load(file)
    if status:
        exit_as(status)
    text = result.pop("text")
    click.echo(json.dumps(result, indent=2) if as_json else text)
