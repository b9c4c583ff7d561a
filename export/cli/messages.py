"""The command's own remarks, errors and warnings: one line each, on stderr."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator

import click

from instrument.base.text import printable
from instrument.base.urls import without_secrets
from instrument.base.warning import describe


def say(message: str) -> None:
    with contextlib.suppress(OSError):
        click.echo(f"pipespan: {printable(without_secrets(message))}", err=True)


def explain(error: Exception) -> str:
    if isinstance(error, click.UsageError) and error.ctx is not None:
        return f"{error.format_message()} See `{error.ctx.command_path} --help`."
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    return str(error) if isinstance(error, OSError | ValueError) else describe(error)


@contextlib.contextmanager
def warnings_as_lines() -> Iterator[None]:
    """Each is said once, after the block. If that fails, the error speaks alone."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", RuntimeWarning)
        yield
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        say(f"warning: {message.removeprefix('pipespan: ')}")
