"""The end of a recorded program: its report on stderr, and its Parquet file beside its run."""

from __future__ import annotations

import contextlib
import os

import click

from export.cli.messages import say
from export.cli.snapshot import take_snapshot
from export.cli.sources import journals_in, open_profile
from export.cli.where import left_open
from export.parquet_writer import to_file
from instrument.base import topology
from instrument.base.text import printable
from instrument.writing.files import LOOKS, SPANS, TOTALS


@click.command("finish", hidden=True)
@click.argument("folder")
def command(folder: str) -> None:
    """What a program that was recorded through PIPESPAN_DIR starts as it ends."""
    files = journals_in(folder)
    seen = take_snapshot([folder]) if files else None
    if seen is None or seen.capture.catalog.sites:
        finish(folder)
    elif seen.alive:
        say(f"the program has left processes running, which record into {folder}")
    else:
        # While the variable is set every Python tool is recorded, and most load no data.
        for file in files:
            for suffix in (TOTALS, SPANS, *LOOKS):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(file.removesuffix(TOTALS) + suffix)
        with contextlib.suppress(OSError):
            os.rmdir(folder)
        say("the program ran no stage and no span")


def finish(folder: str) -> None:
    if not journals_in(folder):
        with contextlib.suppress(OSError):
            os.rmdir(folder)
        say("nothing was recorded: no Python process that can load pipespan ran")
        return
    prof = open_profile([folder])
    try:
        rank = topology.rank()
        sections = ["" if rank is None else f"\nRank {rank.number}:", prof.report()]
        if lines := prof.dump_string():
            sections += ["", *map(printable, lines.expandtabs().splitlines())]
        if still_open := left_open(take_snapshot([folder])):
            sections += ["\nOpen at the end:", still_open]
        with contextlib.suppress(OSError):  # nobody reads it, but the file is still wanted
            click.echo("\n".join(sections) + "\n", err=True)
    finally:
        to_file(prof, path := folder + ".parquet", 0o600)  # as private as the run
    say(f"wrote {path}")
