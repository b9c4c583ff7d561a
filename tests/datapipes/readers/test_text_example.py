import os
from pathlib import Path

import pytest
from cases_readers import written

import export

# Runs the example as if only the run-time dependencies were installed.
RUN = f"""
    import runpy, sys
    sys.modules.update(torch=None, numpy=None, pandas=None)
    runpy.run_path({str(Path(__file__).parents[3] / "examples/text_loader.py")!r}, None, "__main__")
"""


def items_of(result):
    path = result.stdout.rpartition("Every span is in ")[2].strip()
    return {stage.name: stage.items for stage in export.read_parquet(path).stages()}


def test_it_loads_the_standard_library(python):
    result = python(RUN)
    assert "Mapper(tokenise)" in result.stdout
    assert items_of(result)["LineReader"] > 50_000


def test_it_says_what_it_did_with_a_messy_folder(python, tmp_path):
    files = {
        "wide.txt": "one\ntwo".encode("utf-16"),
        "old.txt": "café au lait".encode("cp1252"),
        "picture.png": b"\x89PNG\0\0",
        ".hidden": b"three",
    }
    written(tmp_path / "mes données" / "sub", files)
    os.mkfifo(tmp_path / "mes données" / "sub" / "pipe")
    result = python(RUN, "mes données")
    assert "1 binary, 1 not regular files" in result.stdout
    assert "old.txt" in result.stdout.partition("Loaded")[0]
    assert items_of(result)["Shuffler"] == 2 * 3


@pytest.mark.parametrize(("folder", "message"), [("empty", "no text"), ("nowhere", "not a folder")])
def test_it_explains_a_useless_folder(python, tmp_path, folder, message):
    (tmp_path / "empty").mkdir()
    result = python(RUN, folder, check=False)
    assert result.returncode and message in result.stderr and "Traceback" not in result.stderr
    assert not list(tmp_path.glob("*.parquet"))
