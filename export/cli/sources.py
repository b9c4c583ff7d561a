"""Paths on the command line as one Profile, whatever kind each is."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import click

from export.parquet_reader import read_parquet
from export.parquet_writer import is_uri
from instrument import Profile, load
from instrument.reading.capture import Capture, Source
from instrument.writing.files import SPANS, TOTALS

profiles_argument = click.argument("paths", metavar="PROFILE...", nargs=-1, required=True)


def journals_in(path: str) -> list[str]:
    return sorted(map(str, Path(path).rglob(f"*{TOTALS}"))) if os.path.isdir(path) else []


def open_profile(paths: Sequence[str]) -> Profile:
    """A directory with journals is read as a run, and the Parquet files in it are passed over."""
    runs = [path for path in paths if journals_in(path)]
    stored = [_checked(path) for path in paths if path not in runs]
    sources: list[Source] = load(runs).capture().sources if runs else []
    seen = {process.id for source in sources for process in source.processes}
    for source in read_parquet(stored).capture().sources if stored else ():
        repeated = [process.id in seen for process in source.processes]
        if not any(repeated):
            sources.append(source)
        elif not all(repeated):
            raise ValueError("a Parquet file repeats some processes of the runs, but not all")
    return Profile.from_capture(Capture(sources))


def _checked(path: str) -> str:
    if is_uri(path):
        return path
    os.stat(path)
    if os.path.isdir(path):
        os.listdir(path)  # a directory that cannot be read would seem empty
        if not any(file.suffix.lower() == ".parquet" for file in Path(path).rglob("*")):
            raise ValueError(f"{path} is not a profile: it has no journal and no Parquet file")
    elif not os.path.isfile(path):
        raise ValueError(f"{path} is not a profile: it is neither a file nor a directory")
    elif path.endswith((TOTALS, SPANS)):
        raise ValueError(f"{path} is only a part of a run: give its directory")
    return path
