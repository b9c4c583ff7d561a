"""The subcommands as one command, and its exit status."""

from __future__ import annotations

import io
import os
import signal
import sys
from typing import NoReturn

import click

from export.cli import diff, export, finish, report, run, top, tune, where
from export.cli.messages import explain, say, warnings_as_lines

TROUBLE = 2  # as with diff(1), 1 is kept for a difference


@click.group(
    commands=[module.command for module in (run, tune, report, export, diff, top, where, finish)],
    context_settings={"help_option_names": ["-h", "--help"]},
    invoke_without_command=True,
)
@click.version_option(package_name="pipespan", message="pipespan %(version)s")
@click.pass_context
def pipespan(context: click.Context) -> None:
    """Why is the loop waiting for data, and what should change?

    A PROFILE is a run directory, a Parquet file or a directory of Parquet files.
    """
    if context.invoked_subcommand is None:
        click.echo(context.get_help(), err=True)
        context.exit(TROUBLE)


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings_as_lines():
            status = _invoke()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes once more as it exits
        status = 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except Exception as error:
        say(explain(error))
        status = TROUBLE
    sys.exit(status)


def _invoke() -> int:
    """Not `pipespan.main()`, which gives a closed pipe and Ctrl-C the status of a difference."""
    try:
        with pipespan.make_context("pipespan", sys.argv[1:]) as context:
            pipespan.invoke(context)
    except click.exceptions.Exit as request:
        return request.exit_code
    return 0
