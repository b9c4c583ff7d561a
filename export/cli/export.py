"""`pipespan export`."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections.abc import Callable

import click

import export
from export.cli.sources import open_profile, profiles_argument
from instrument import Profile

# Each format's writer, and the endings that imply it.
FORMATS: dict[str, tuple[Callable[[Profile, str], object], tuple[str, ...]]] = {
    "parquet": (export.to_parquet, (".parquet", "/")),
    "html": (export.to_html, (".html", ".htm")),
    "chrome": (export.to_chrome_trace, (".json", ".gz")),
    "folded": (export.to_folded, (".folded", ".txt")),
}


@click.command("export")
@profiles_argument
@click.option("-o", "--output", metavar="OUT", help="Where to write; - for stdout.")
@click.option(
    "-f", "--format", "kind", type=click.Choice(list(FORMATS)), help="Whatever OUT ends in."
)
def command(paths: tuple[str, ...], output: str | None, kind: str | None) -> None:
    """Write Parquet, HTML, a Chrome trace or folded stacks.

    Without -o, the last path is OUT. Its ending gives the format: .parquet (or / for a dataset),
    .html, .json or .json.gz, .folded.
    """
    if output is None:
        paths, output = _last_is_output(paths)
    write, _ = FORMATS[kind or _format_of(output)]
    prof = open_profile(paths)
    if os.path.isfile(output) and any(
        os.path.isfile(path) and os.path.samefile(path, output) for path in paths
    ):
        raise ValueError(f"{output} is being read, so it cannot be written")
    if output != "-":
        write(prof, output)
        return
    with tempfile.TemporaryDirectory() as folder:
        write(prof, staged := os.path.join(folder, "export"))
        with open(staged, "rb") as file:
            shutil.copyfileobj(file, sys.stdout.buffer)
        sys.stdout.flush()


def _last_is_output(paths: tuple[str, ...]) -> tuple[tuple[str, ...], str]:
    if len(paths) < 2:
        raise click.UsageError("Say where to write, as in -o profile.html.")
    # `export *.parquet` must not replace the last of them.
    if all(path.endswith(".parquet") and os.path.isfile(path) for path in paths[-2:]):
        raise click.UsageError(f"{paths[-1]} exists and may be an input: name the output with -o.")
    return paths[:-1], paths[-1]


def _format_of(output: str) -> str:
    for kind, (_, endings) in FORMATS.items():
        if output.lower().endswith(endings):
            return kind
    raise click.UsageError(
        f"The name {output} gives no format: end it in .parquet, .html, .json or .folded, "
        "or add --format."
    )
