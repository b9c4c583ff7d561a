import ast
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import datapipes
import export
from _native.journal import totals
from instrument.base import locations
from instrument.reading.counters import Counters

ROOT = Path(__file__).parent.parent


def registrations(path):
    """The lines that a module runs as it is imported, if they hook it into something."""
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Expr | ast.AugAssign):
            line = ast.unparse(node)
            if re.match(r"os.register_at_fork|atexit|when_imported|recorder.connect|hooks", line):
                yield line


@pytest.mark.parametrize("package", ["instrument", "datapipes"])
def test_nothing_hooks_itself_in_as_it_is_imported(package):
    assert not [line for path in (ROOT / package).rglob("*.py") for line in registrations(path)]


@pytest.mark.parametrize("package", ["instrument", "datapipes"])
def test_the_functions_that_the_wiring_names_exist(package):
    text = (ROOT / package / "wiring.py").read_text()
    named = re.findall(r'if_(loaded|installed)\("(.+?)", "(\w+)"\)', text)
    assert named
    for kind, module, function in named:
        path = ROOT.joinpath(*["instrument/adapters"] * (kind == "installed"), *module.split("."))
        assert re.search(rf"^(def )?{function}\b", path.with_suffix(".py").read_text(), re.M)


def test_the_typed_counters_are_those_of_the_core():
    assert Counters._fields == totals.COUNTERS


def test_our_own_code_is_told_from_the_users():
    assert all(locations.is_ours(each.__file__) for each in (datapipes, export, locations))
    assert not locations.is_ours(__file__)


@pytest.mark.parametrize("source", sorted((ROOT / "_native").rglob("*.pyx")), ids=lambda p: p.stem)
def test_what_a_native_stub_declares_exists(source):
    def check(body, owner):
        for node in body:
            name = getattr(node, "name", None) or getattr(getattr(node, "target", None), "id", "_")
            assert name.startswith("_") or hasattr(owner, name), name
            if isinstance(node, ast.ClassDef):
                check(node.body, getattr(owner, name))

    stub = ast.parse(source.with_suffix(".pyi").read_text())
    check(stub.body, importlib.import_module(f"_native.{source.parent.name}.{source.stem}"))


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
        assert not [name for name in sys.modules if name.startswith("datapipes.iter.")]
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
