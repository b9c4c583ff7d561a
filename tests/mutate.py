"""Switches off each rule of the diagnosis in turn, and fails if no test notices: `make mutate`.

A rule is a comparison with a threshold, which is made always true and always false, or an `if`
in a file that decides, which is never taken. Arguments name the files to try, without `.py`.
"""

import ast
import contextlib
import importlib.machinery
import multiprocessing
import os
import sys
from pathlib import Path

import hypothesis  # noqa: F401 (imported once, for all of the forks)
import pyarrow.parquet  # noqa: F401
import pytest

ROOT = Path(__file__).parent.parent
DECIDING = {"accounts", "changes", "cores", "findings", "model", "outliers", "state", "advisor"}
DECIDING |= {"cures", "for_loaders", "for_stages", "loaders", "symptoms", "trends", "verdict"}
TESTS = [ROOT / "tests/instrument/diagnosis", "--without-peers", "--clock-free", "--exitfirst"]


def rules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Compare) and "thresholds." in ast.unparse(node):
            yield from ((path, node, value) for value in (True, False))
        # An early return for something that is absent is no rule.
        elif isinstance(node, ast.If) and path.stem in DECIDING and not is_a_guard(node):
            yield path, node.test, False


def is_a_guard(node):
    test, last = ast.unparse(node.test), node.body[-1]
    return isinstance(last, ast.Return) and (test.startswith("not ") or test.endswith("is None"))


def passes_with(path, rule, value):
    class Switch(ast.NodeTransformer):
        def visit(self, node):
            if rule is not None and ast.dump(node, include_attributes=True) == wanted:
                return ast.copy_location(ast.Constant(value), node)
            return self.generic_visit(node)

    def get_code(loader, name):
        if loader.path != str(path):
            return plain(loader, name)
        return compile(Switch().visit(ast.parse(path.read_text())), path, "exec")

    wanted = rule and ast.dump(rule, include_attributes=True)
    plain = importlib.machinery.SourceFileLoader.get_code
    importlib.machinery.SourceFileLoader.get_code = get_code
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        return pytest.main([*map(str, TESTS), "--tb=no", "-pno:cacheprovider", "--timeout=20"]) == 0


if __name__ == "__main__":
    paths = sorted((ROOT / "instrument/diagnosis").absolute().rglob("*.py"))
    tried = [r for path in paths if path.stem in (sys.argv[1:] or [path.stem]) for r in rules(path)]
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        if not pool.apply(passes_with, (paths[0], None, None)):
            sys.exit("The tests fail with no rule switched off.")
        passed = pool.starmap(passes_with, tried, chunksize=1)
    missed = [rule for rule, unnoticed in zip(tried, passed, strict=True) if unnoticed]
    for path, rule, value in missed:
        print(f"{path.name}:{rule.lineno}: no test notices {value} for {ast.unparse(rule)}")
    print(f"{len(tried) - len(missed)} of {len(tried)} noticed")
    sys.exit(bool(missed))
