"""Loads a folder of text as batches of tokens, and says where the time went.

    python examples/text_loader.py [FOLDER]

The default folder is Python's own standard library.
"""

from __future__ import annotations

import argparse
import os
import re
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import export
import instrument
from datapipes import FileLister, IterDataPipe
from datapipes.readers.text import encoding_of

BATCH_SIZE = 64
MOST_BATCHES = 5_000  # keeps a large folder to a few seconds
TOKEN = re.compile(r"\w+|[^\w\s]")
# Not the library itself; and its tests hold files that are mis-encoded on purpose.
OUTSIDE_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}


def list_files(folder: Path | None) -> IterDataPipe[str]:
    if folder is not None:
        return FileLister(visible(folder), recursive=True).filter(
            lambda path: f"{os.sep}." not in path[len(str(folder)) :]
        )
    library = Path(sysconfig.get_path("stdlib"))
    roots = [path for path in visible(library) if path.name not in OUTSIDE_THE_LIBRARY]
    return FileLister(roots, "*.py", recursive=True)


def visible(folder: Path) -> list[Path]:
    entries = (path for path in folder.iterdir() if not path.name.startswith("."))
    return sorted(path for path in entries if os.path.isdir(path) or os.path.isfile(path))


def only_text(paths: Iterable[str], left_out: Counter[str]) -> Iterator[str]:
    for path in paths:
        if problem := why_not_text(path):
            left_out[problem] += 1
        else:
            yield path


def why_not_text(path: str) -> str | None:
    if not os.path.isfile(path):  # opening a named pipe would wait for ever
        return "not regular files"
    try:
        with open(path, "rb") as file:
            head = file.read(4096)
    except OSError:
        return "unreadable"
    text = head.decode(encoding_of(head), "replace")
    return "binary" if "\0" in text or text.count("\ufffd") > 0.3 * len(text) else None


def build(files: IterDataPipe[str], notes: Counter[str], damaged: set[str]) -> IterDataPipe[Any]:
    """Each line gives two samples, its tokens forwards and backwards."""

    def tokenise(named_line: tuple[str, str]) -> list[str]:
        path, line = named_line
        if "\ufffd" in line:
            damaged.add(path)
        return TOKEN.findall(line)

    lines = files.apply(only_text, notes).open_files().readlines(errors="replace")
    forwards, backwards = lines.map(tokenise).filter(bool).fork(2)
    return forwards.mux(backwards.map(reverse)).shuffle(buffer_size=1000).batch(BATCH_SIZE)


def reverse(tokens: list[str]) -> list[str]:
    return tokens[::-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="default: the standard library")
    folder = parser.parse_args().folder
    if folder is not None and not (folder := folder.expanduser()).is_dir():
        parser.error(f"{str(folder)!r} is not a folder")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]

    left_out: Counter[str] = Counter()
    damaged: set[str] = set()
    vocabulary: Counter[str] = Counter()
    batches = 0
    prof = instrument.enable()
    try:
        for batch in islice(build(list_files(folder), left_out, damaged), MOST_BATCHES):
            vocabulary.update(token for sample in batch for token in sample)  # the "training"
            batches += 1
    except OSError as error:
        sys.exit(f"Cannot read the folder: {error}")
    finally:
        instrument.disable()

    if left_out:
        print("Files left out:", ", ".join(f"{n} {why}" for why, n in left_out.items()))
    if damaged:
        print(f"Files with bytes that are not UTF-8, read as U+FFFD: {len(damaged)}", end="")
        print(f", such as {min(damaged)!r}. If you know their encoding, give it to open_files().")
    if not batches:
        sys.exit(f"Found no text in {str(folder)!r}.")
    first = "the first " if batches == MOST_BATCHES else ""
    print(f"Loaded {first}{batches:,} batches with {len(vocabulary):,} distinct tokens.\n")
    print(prof.report())
    print(f"\nEvery span is in {export.to_parquet(prof)}")


if __name__ == "__main__":
    main()
