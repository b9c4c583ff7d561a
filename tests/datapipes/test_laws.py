"""The laws that every pipe obeys. A new pipe needs only an entry in a `tests/cases_*.py`.

An entry of `CASES` builds, from a folder and a size, a pipeline that ends in the pipe.
"""

import ast
import contextlib
import copy
import doctest
import gc
import inspect
import itertools
import os
import pickle
import sys
import time
import tracemalloc
import warnings
import weakref
from collections import Counter
from pathlib import Path

import pytest
from every_case import CASE_MODULES, CASES, plain
from workloads import eventually

import datapipes
import instrument
from datapipes import IterDataPipe, MapDataPipe
from datapipes.core.graph import sources_first
from datapipes.core.pipe import Pipe

TESTS = Path(__file__).parents[1]
PACKAGE = Path(datapipes.__file__).parent
N = 14

# These classes give pipes of another class, after which the stages are named.
STAGE_NAMES = {
    "Demultiplexer": "_ChildDataPipe",
    "Forker": "_ChildDataPipe",
    "RandomSplitter": "SplitterIterator",
    "RoundRobinDemultiplexer": "_ChildDataPipe",
    "UnZipper": "_ChildDataPipe",
    "map.UnZipper": "_Column",
}

# As in torch, these make a stage of a root that is given as a path.
LISTERS = ("FileLister", "FSSpecFileLister")

MAY_GROW = {
    **dict.fromkeys(LISTERS, "it sorts a folder's names"),
    "ZipArchiveLoader": "a zip file's directory is read whole",
    "map.InMemoryCacheHolder": "it is a cache",
    "map.IterToMapConverter": "it makes a dict of its source",
    "map.Shuffler": "it holds a permutation of the indices",
}


def exported_pipes():
    """Each class once, under its first name. Those of datapipes.map get a prefix."""
    found = {}
    for prefix, package in (("", datapipes.iter), ("map.", datapipes.map)):
        for name in package.__all__:
            cls = getattr(package, name)
            if issubclass(cls, Pipe) and cls not in (IterDataPipe, MapDataPipe):
                found.setdefault(cls, prefix + (name if prefix else cls.__name__))
    return {name: cls for cls, name in found.items()}


PIPES = exported_pipes()
METHODS = {
    f"{base.__name__}.{method}": cls
    for base in (IterDataPipe, MapDataPipe)
    for method, cls in base.functions.items()
    if cls.__module__.startswith("datapipes.") and cls.__name__ in vars(sys.modules[cls.__module__])
}

every_pipe = pytest.mark.parametrize("name", sorted(PIPES))


def leaves(item):
    return [leaf for part in item for leaf in leaves(part)] if type(item) is list else [repr(item)]


class Built:
    """A case's pipeline in a folder of its own."""

    def __init__(self, case, folder, n):
        folder.mkdir()
        self.pipe, self.folder = case(folder, n), folder

    def epoch(self, pipe=None):
        items = [plain(item, self.folder) for item in (self.pipe if pipe is None else pipe)]
        assert items, "a case must yield something"
        return items

    def pipes(self):
        return [pipe for pipe, _ in sources_first([self.pipe])]

    def is_random(self):
        return any("_seeds" in vars(pipe) for pipe in self.pipes())


@pytest.fixture
def build(tmp_path):
    numbers = itertools.count()

    def build(name_or_case, n=N):
        case = CASES.get(name_or_case, name_or_case)
        return Built(case, tmp_path / f"run{next(numbers)}", n)

    return build


def stage_name(name):
    return STAGE_NAMES.get(name, PIPES[name].__name__)


def subjects(name, built):
    return [pipe for pipe in built.pipes() if type(pipe).__name__ == stage_name(name)]


def test_every_pipe_is_exported_and_has_a_case():
    assert set(METHODS.values()) <= set(PIPES.values())
    assert sorted(CASES) == sorted(PIPES)
    assert set(STAGE_NAMES) | set(MAY_GROW) <= set(PIPES)


@every_pipe
def test_recording_changes_no_item(name, build):
    expected = build(name).epoch()
    for mode in ("summary", "trace"):
        with instrument.profile(mode=mode):
            assert build(name).epoch() == expected


@every_pipe
def test_it_is_a_named_stage_that_counts_its_items(name, build):
    built = build(name)
    with instrument.profile() as prof:
        items = built.epoch()
    rows = [row for row in prof.stages() if row.name.startswith(stage_name(name))]
    assert len(items) in [row.items for row in rows], prof.stages()

    renamed = build(name)
    subjects(name, renamed)[-1].named("mine")
    with instrument.profile() as prof:
        renamed.epoch()
    assert [row.items for row in prof.stages() if row.name == "mine"] == [len(items)]


@every_pipe
def test_it_hides_no_other_stage(name, build, monkeypatch):
    new, made_by_us = Pipe.__new__, []

    def noting(cls, *args, **kwargs):
        frame = sys._getframe(1)
        while Path(frame.f_code.co_filename).name in ("chaining.py", "typing.py"):
            frame = frame.f_back
        if PACKAGE in Path(frame.f_code.co_filename).parents:
            maker = type(frame.f_locals.get("self")).__name__
            if maker not in LISTERS:
                made_by_us.append(cls.__name__)
        return new(cls)

    monkeypatch.setattr(Pipe, "__new__", staticmethod(noting))
    build(name).epoch()
    assert set(made_by_us) <= {STAGE_NAMES.get(name)}


@every_pipe
def test_a_second_epoch_has_the_same_items(name, build):
    built = build(name)
    first, second = built.epoch(), built.epoch()
    if built.is_random():
        assert first != second
        assert Counter(leaves(first)) == Counter(leaves(second))
    else:
        assert first == second


@every_pipe
def test_an_abandoned_pass_leaves_nothing_for_the_next(name, build):
    built, reference = build(name), build(name)
    next(iter(built.pipe))
    reference.epoch()
    assert built.epoch() == reference.epoch()


@every_pipe
def test_two_iterators_are_independent(name, build):
    built, reference = build(name), build(name)
    expected = [reference.epoch(), reference.epoch()]
    seen = [[], []]
    for items in itertools.zip_longest(built.pipe, built.pipe):
        for passed, item in zip(seen, items, strict=True):
            passed.append(plain(item, built.folder))
    assert seen == expected


@every_pipe
@pytest.mark.parametrize("used", [False, True], ids=["fresh", "used"])
def test_a_pickle_or_deep_copy_goes_on_as_the_original(name, used, build):
    for duplicate in (copy.deepcopy, lambda pipe: pickle.loads(pickle.dumps(pipe))):
        built = build(name)
        if used:
            built.epoch()
        assert built.epoch(duplicate(built.pipe)) == built.epoch()


@every_pipe
def test_a_length_is_true_or_refused(name, build):
    for n in (N, N + 1, N + 2):
        built = build(name, n)
        try:
            length = len(built.pipe)
        except TypeError:
            continue
        assert length == len(built.epoch()) == len(built.pipe)


def open_files(folder):
    inodes = {(s.st_dev, s.st_ino): path for path in folder.rglob("*") for s in [path.stat()]}
    found = []
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError, KeyError):
            status = os.fstat(descriptor)
            found.append(inodes[status.st_dev, status.st_ino])
    return found


def left_after_stopping(built, stop, patience_s=10):
    """The files still open after an early stop, and those that only their finalizer closed."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ResourceWarning)
        gc.disable()
        try:
            iterator = iter(built.pipe)
            next(iterator)
            if stop == "close":
                iterator.close()
            else:
                del iterator
            deadline = time.monotonic() + patience_s  # a thread of the pipe may be the one to close
            while (left := open_files(built.folder)) and time.monotonic() < deadline:
                time.sleep(0.01)
        finally:
            gc.enable()
    return left + [each.message for each in caught if str(built.folder) in str(each.message)]


@every_pipe
@pytest.mark.parametrize("stop", ["close", "drop"])
@pytest.mark.parametrize("recording", [False, True], ids=["off", "recording"])
def test_files_close_when_the_consumer_stops(name, stop, recording, build):
    with instrument.profile(enabled=recording, mode="summary"):
        assert left_after_stopping(build(name, 40), stop) == []


@every_pipe
def test_a_pipeline_is_freed_without_the_collector(name, build):
    """Or one that is built anew for each epoch would get new rows in a profile."""
    gc.disable()
    try:
        built = build(name)
        built.epoch()
        stages = [weakref.ref(each._stage) for each in built.pipes()]
        del built
        eventually(lambda: not any(each() for each in stages), 3)
    finally:
        gc.enable()


# Python's cache of attribute lookups keeps thousands of computed names, which looks like growth.
forget_names = getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache


def peak_bytes(built):
    for pipe in built.pipes():  # a folder's names are not held against the pipes after the lister
        for attribute, source in vars(pipe).items():
            if type(source).__name__ in LISTERS:
                vars(pipe)[attribute] = list(source)
    tracemalloc.start()
    try:
        for number, item in enumerate(built.pipe):
            plain(item, built.folder)
            if number % 100 == 99:  # a free-threaded Python lets cycles pile up for long
                gc.collect(1)
            if number % 10 == 9:
                forget_names()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def grows(build, case, sizes):
    """Does the peak rise from each size to the next? A fixed buffer stops at some size."""
    build(case).epoch()  # for the imports
    peaks = ((n, peak_bytes(build(case, n))) for n in sizes)
    return all(high - low > 16 * (n - m) for (m, low), (n, high) in itertools.pairwise(peaks))


@every_pipe
def test_memory_does_not_grow_with_the_stream(name, build):
    if name in MAY_GROW:
        assert grows(build, name, (100, 400)), "it needs no exemption"
    else:
        assert not grows(build, name, (100, 400, 1600, 6400, 50_000, 200_000))


class Hoarder(IterDataPipe):
    """Breaks the laws on files and on memory, to show that their checks can fail."""

    def __init__(self, source):
        self.source = source

    def __iter__(self):
        self.iterator, self.seen = iter(self.source), []
        for item in self.iterator:
            self.seen.append(item)
            yield item


def test_a_pipe_that_hoards_is_caught(build):
    def case(folder, n):
        return Hoarder(CASES["Filter"](folder, 2 * n))

    assert left_after_stopping(build(case), "close", patience_s=0)
    assert grows(build, case, (100, 400, 1600))


@every_pipe
def test_the_docstring_shows_it_in_an_example_that_runs(name, tmp_path, monkeypatch):
    cls = PIPES[name]
    module = sys.modules[cls.__module__]
    text = vars(cls).get("__doc__") or ""
    example = doctest.DocTestParser().get_doctest(text, dict(vars(module)), name, None, 0)
    source = "".join(each.source for each in example.examples)
    calls = [f".{method.partition('.')[2]}(" for method in METHODS if METHODS[method] is cls]
    assert any(call in source for call in [f"{cls.__name__}(", *calls])
    monkeypatch.chdir(tmp_path)
    assert doctest.DocTestRunner(verbose=False).run(example).failed == 0


def stubs():
    """Each chained method's parameters in the stubs. Of overloads, the first has every default."""
    found = {}
    for path in (PACKAGE / "methods").glob("*.pyi"):
        for holder in ast.parse(path.read_text()).body:
            if isinstance(holder, ast.ClassDef):
                base = "MapDataPipe" if holder.name.startswith("Map") else "IterDataPipe"
                for node in holder.body:
                    if isinstance(node, ast.FunctionDef):
                        found.setdefault(f"{base}.{node.name}", node.args)
    return found


STUBS = stubs()


def test_every_stub_has_a_method():
    assert sorted(STUBS) == sorted(METHODS)


@pytest.mark.parametrize("method", sorted(METHODS))
def test_the_stub_matches_the_constructor(method):
    cls = METHODS[method]
    for node in ast.walk(STUBS[method]):
        if isinstance(node, ast.arg):
            node.annotation = None
    stub = eval(f"lambda {ast.unparse(STUBS[method])}: None")
    declared = list(inspect.signature(stub).parameters.values())[1:]
    constructor = cls.__new__ if "__new__" in vars(cls) else cls.__init__
    _, source, *actual = inspect.signature(constructor).parameters.values()
    if source.kind is source.VAR_POSITIONAL:
        actual.insert(0, source)
    assert [(p.name, p.kind) for p in declared] == [(p.name, p.kind) for p in actual]
    for said, real in zip(declared, actual, strict=True):
        assert (
            real.default is not real.empty if said.default is ... else said.default == real.default
        )


def test_no_pipe_needs_torch(python, tmp_path):
    result = python(
        """
        import importlib, pathlib, sys

        sys.modules["torch"] = None  # importing it now fails
        sys.path.insert(0, sys.argv[1])
        for module in sys.argv[2:]:
            for name, case in importlib.import_module(module).CASES.items():
                folder = pathlib.Path(name).absolute()
                folder.mkdir()
                next(iter(case(folder, 14)))
                print(name)
        """,
        TESTS,
        *CASE_MODULES,
    )
    assert sorted(result.stdout.split()) == sorted(PIPES)
