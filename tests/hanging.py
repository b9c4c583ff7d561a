"""Waits for what a hung program's run has to say."""

import time

from click.testing import CliRunner

from export.cli.main import pipespan
from export.cli.sources import journals_in


def where(path):
    return CliRunner().invoke(pipespan, ["where", str(path)], catch_exceptions=False).output


def once_it_says(path, *words):
    """The output of `where`, as soon as it has them all."""
    deadline = time.monotonic() + 120
    while True:
        said = where(path) if journals_in(str(path)) else ""
        if all(word in said for word in words):
            return said
        assert time.monotonic() < deadline, said
        time.sleep(0.3)


def paragraph(text, word):
    """The one whose first line has `word`."""
    (found,) = [e for e in text.split("\n\n") if word in e.partition("\n")[0] and "HUNG" not in e]
    return found


def line_of(source, words):
    (number,) = [n for n, line in enumerate(source.split("\n"), 1) if words in line]
    return number
