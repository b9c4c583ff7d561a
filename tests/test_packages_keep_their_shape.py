import ast
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MAY_IMPORT = {
    "instrument": {"_native"},
    "datapipes": {"instrument", "_native"},
    "export": {"instrument"},
}
EXCEPTIONS = {("instrument/profiles.py", "export")}  # export_chrome_trace, when it is called


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_run_one_way(package):
    forbidden = {*MAY_IMPORT, "_native"} - MAY_IMPORT[package] - {package}
    found = set()
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for name in [getattr(node, "module", None) or each.name for each in node.names]:
                    found.add((path.relative_to(ROOT).as_posix(), name.partition(".")[0]))
    assert {entry for entry in found if entry[1] in forbidden} <= EXCEPTIONS


@pytest.mark.parametrize("source", sorted((ROOT / "_native").glob("*.pyx")), ids=lambda p: p.stem)
def test_what_a_native_stub_declares_exists(source):
    def check(body, owner):
        for node in body:
            name = getattr(node, "name", None) or getattr(getattr(node, "target", None), "id", "_")
            assert name.startswith("_") or hasattr(owner, name), name
            if isinstance(node, ast.ClassDef):
                check(node.body, getattr(owner, name))

    stub = ast.parse(source.with_suffix(".pyi").read_text())
    check(stub.body, importlib.import_module(f"_native.{source.stem}"))


def test_recording_needs_nothing_heavy_and_works_beside_a_users_export(python, tmp_path):
    (tmp_path / "export.py").write_text("raise AssertionError('the wrong export')")
    python("""
        import sys, instrument
        from datapipes import IterableWrapper
        with instrument.profile() as prof:
            list(IterableWrapper(range(9)).shuffle().batch(2))
        assert "Batcher" in prof.report()
        assert not {"pyarrow", "numpy", "torch"} & set(sys.modules)
        assert prof.function_events
    """)


def test_importing_datapipes_leaves_out_what_is_slow_to_import(python):
    python("""
        import sys
        before = set(sys.modules)
        import datapipes
        assert not {"inspect", "asyncio"} & (set(sys.modules) - before)
    """)


def test_chained_methods_are_typed(tmp_path):
    (tmp_path / "user.py").write_text(
        "from datapipes import IterableWrapper\n"
        "pipe = IterableWrapper([1]).map(lambda n: str(n)).shuffle().named('a').batch(2)\n"
        "reveal_type(next(iter(pipe)))\n"
        "pipe.bacth(2)\n"
    )
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "user.py"]
    said = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert "DataChunk[str]" in said.replace("builtins.", "") and 'no attribute "bacth"' in said
    assert "Found 1 error" in said
