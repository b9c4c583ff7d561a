import argparse
import ast
import inspect
import linecache
import tokenize

import pytest

import export
import instrument
from _native.lines.literals import without_literals
from datapipes import IterableWrapper
from instrument.base import locations
from instrument.base.locations import source_line
from instrument.reading.tallies import Tallies


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("get(a, key='SECRET', tries=3)  # SECRET's", 'get(a, key="...", tries=3)'),
        (r"""f(b"a\"SECRET#", r'\\', c)""", 'f(b"...", r"...", c)'),
        ("f('''a'\nSECRET # \n''', b)", 'f("..."\n"..."\n"...", b)'),
        ("f('a\\\nSECRET', b)", 'f("..."\n"...", b)'),
        ("""g(f"{{ {a['SECRET']:'>{b}} SECRET", c)""", 'g(f"...", c)'),
        ('g(f"{a["}SECRET"]} {f"{"SECRET"}"}", c)', 'g(f"...", c)'),
        ("a if'{'else b", 'a if"..."else b'),
        ("f(0xDEADBEEF0123, 12345678901, 0.00000000001)", "f(..., ..., 0.00000000001)"),
        ("f('SECRET\ng()", 'f("..."\ng()'),
    ],
)
def test_only_code_is_left(source, shown):
    assert without_literals(source) == shown == without_literals(shown)


@pytest.mark.parametrize("module", [argparse, ast, inspect, tokenize, locations])
def test_it_agrees_with_pythons_own_parser(module):
    source = inspect.getsource(module)
    shown = without_literals(source)
    assert shown.count("\n") == source.count("\n") and "#" not in shown
    assert set(shown.split('"')[1::2]) == {"..."} and "'" not in shown
    lines = shown.split("\n")
    functions = [each for each in ast.walk(ast.parse(source)) if type(each) is ast.FunctionDef]
    assert all(f"def {each.name}(" in lines[each.lineno - 1] for each in functions)


PROGRAM = '''\
import time
def get(*args, **options):
    time.sleep(0.002)
def load(name):
    """SECRET"""
    time.sleep(0.002) or get(name, token=f"{name} SECRET")  # SECRET
    return f"""SECRET
        SECRET {time.sleep(0.002)}
    """
'''


@pytest.mark.parametrize("with_lines", [False, True])
def test_a_profile_shows_the_line_and_not_its_token(tmp_path, with_lines):
    (program := tmp_path / "job.py").write_text(PROGRAM)
    exec(compile(PROGRAM, str(program), "exec"), names := {})
    with instrument.profile(directory=(run := tmp_path / "run"), with_lines=with_lines) as prof:
        list(IterableWrapper(range(40)).map(names["load"]))
    export.to_html(prof, run / "page.html")
    export.to_parquet(prof, run / "run.parquet")
    shown = f"{prof.stages()[-1].lines}{prof.dump_string()}{prof.report()}"
    assert 'time.sleep(0.002) or get(name, token=f"...")' in shown and "SECRET" not in shown
    assert not any(b"SECRET" in each.read_bytes() for each in run.iterdir())
    assert source_line(str(program), 8) == '"..."' and "SECRET" in linecache.getline(
        str(program), 8
    )


def test_a_line_that_an_earlier_release_stored_loses_it_too():
    stored = {"site": {"line:3::job.py": ["get('SECRET')  # SECRET", [1, 0]]}}
    assert Tallies.from_json(stored).to_json() == {
        "site": {"line:3::job.py": ['get("...")', [1, 0]]}
    }
