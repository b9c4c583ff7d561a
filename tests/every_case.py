"""The cases of all pipes, for the tests that hold each to the same laws."""

import importlib
import os
from pathlib import Path

CASE_MODULES = sorted(path.stem for path in Path(__file__).parent.glob("cases_*.py"))
CASES = {
    name: case
    for module in CASE_MODULES
    for name, case in importlib.import_module(module).CASES.items()
}


def plain(item, folder):
    """`item` as a value that compares equal between two runs in different folders."""
    if isinstance(item, str | os.PathLike):
        return str(item).replace(str(folder), "")
    if isinstance(item, dict):
        return {plain(key, folder): plain(value, folder) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return [plain(part, folder) for part in item]
    for method in ("read", "tolist", "to_pylist"):
        if hasattr(item, method):
            return plain(getattr(item, method)(), folder)
    return item
