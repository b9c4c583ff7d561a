"""How long a new process takes to import pipespan, against one that imports nothing."""

from __future__ import annotations

import functools
import subprocess
import sys

from harness import Results, heading, table, target, timed

PROGRAMS = {
    "nothing": "pass",
    "import instrument": "import instrument",
    "import datapipes": "import datapipes",
    "a first pipeline": "from datapipes import IterableWrapper as W\n"
    "list(W('ab').map(str).shuffle().batch(2))",
    "every pipe": "from datapipes import *",
}


def start(source: str) -> float:
    return timed(lambda: subprocess.run([sys.executable, "-c", source], check=True))


if __name__ == "__main__":
    results = Results({name: functools.partial(start, s) for name, s in PROGRAMS.items()}, 40)
    heading("Starting a process")
    rows = [
        [name, f"{results.median(name) / 1e6:.0f}", f"{results.ratio(name, 'nothing'):.1f}"]
        for name in PROGRAMS
    ]
    table(["program", "ms", "× a bare start"], rows)
    target(
        "import datapipes, × a bare start", results.ratio("import datapipes", "nothing"), at_most=4
    )
