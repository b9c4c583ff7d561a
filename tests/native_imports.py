"""For `make lint`: imports within `_native` run one way. import-linter cannot read Cython."""

import graphlib
import re
import sys
from collections import defaultdict
from pathlib import Path

NATIVE = Path(__file__).parent.parent / "_native"
# Each folder may import only those before it.
LAYERS = ["system", "journal", "recording", "lines", "stages", "hangs", "pipes", "adapters"]
IMPORT = re.compile(r"^ *from _native\.(\w+)(?:\.(\w+))? c?import (.*)", re.M)


def text_of(path):
    text = path.read_text()
    included = re.findall(r'^include "(.+)"', text, re.M)
    return "\n".join([text, *(path.with_name(name).read_text() for name in included)])


def faults(native=NATIVE):
    imports = defaultdict(set)
    for path in [*native.glob("*/*.pyx"), *native.glob("*/*.pxd")]:
        here = path.parent.name
        for folder, module, names in IMPORT.findall(text_of(path)):
            if LAYERS.index(folder) > LAYERS.index(here):
                yield f"{here}/{path.name} imports {folder}, which is above it"
            modules = [module] if module else [each.split()[0] for each in names.split(",")]
            imports[f"{here}.{path.stem}"].update(f"{folder}.{each}" for each in modules)
    try:
        graphlib.TopologicalSorter({k: v - {k} for k, v in imports.items()}).prepare()
    except graphlib.CycleError as error:
        yield f"these import each other: {', '.join(error.args[1])}"


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or None)
