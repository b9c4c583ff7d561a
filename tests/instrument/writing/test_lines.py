"""The lines of a sample of calls. Sleeps stand for work.

A pause of the machine changes every share, so those are tested in test_shares_of_lines.py.
"""

import contextlib
import copy
import importlib
import json
import linecache
import os
import sys
import threading
import time
from collections import Counter

import pytest
from booking import least_ns, site_of, sums_of
from command import pipespan
from workloads import rows

import export
import instrument
from datapipes import IterableWrapper, IterDataPipe
from instrument.reading.tallies import LINE, UNDER


def helper():
    time.sleep(0.006)  # in the helper


def load(item):
    time.sleep(0.002)  # in load
    helper()
    return item


def profiled(pipe, **options):
    with instrument.profile(**options) as prof:
        list(pipe)
    return prof


def assert_lines_slept(prof, name, least_ms):
    """No sleep ends early, and no time is counted twice, so no other line has it too."""
    sums, found = sums_of(prof, name), Counter()
    for place, ns in tallied(prof, name, LINE).items():
        number, transform, file = place.split(":", 2)
        found[transform or comment_at(file, int(number))] += ns
    assert sums.traced_calls and found.total() <= sums.traced_ns
    for text, ms in least_ms.items():
        assert found[text] >= sums.traced_calls * least_ns(ms / 1000), found


def tallied(prof, name, prefix):
    """The nanoseconds that the tracer stored, before any share is made of them."""
    site, found = site_of(prof, name), Counter()
    for process, _ in site.by_process:
        for place, tally in process.tallies.beginning(site.key, prefix):
            found[place] += tally.numbers[0]
    return found


def comment_at(file, number):
    """From the file, as a profile keeps no comment."""
    return linecache.getline(file, number).strip().rpartition("# ")[2]


def traced(prof):
    return sum(site.totals.sums.traced_calls for site in prof.capture().catalog.sites.values())


@pytest.mark.parametrize("mode", ["trace", "summary"])
def test_a_helpers_line_is_named_with_its_place_and_text(mode):
    prof = profiled(IterableWrapper(range(60)).map(load), mode=mode)
    stage = prof.stages()[-1]
    assert_lines_slept(prof, "Mapper(load)", {"in the helper": 6, "in load": 2})
    assert sum(line.share for line in stage.lines) < 1.0001
    place = helper.__code__.co_filename, helper.__code__.co_firstlineno + 1
    texts = {(line.file, line.line): line.text for line in stage.lines}
    assert texts[place] == "time.sleep(0.006)"
    assert prof.diagnose().to_dict()["stages"][0]["lines"][0]["line"] == stage.lines[0].line


def test_a_librarys_time_is_the_calling_lines():
    nested = [{"box": [1, 2]}] * 3

    def mixed(item):
        total = 0
        for number in range(2000):
            total += number
        copy.deepcopy(nested)
        with contextlib.suppress(ValueError):
            json.loads("{")
        time.sleep(0.01)  # sleep
        return total

    prof = profiled(IterableWrapper(range(60)).map(mixed))
    assert_lines_slept(prof, "Mapper(mixed)", {"sleep": 10})
    assert {line.file for line in prof.stages()[-1].lines} == {__file__}


class Pairs(IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        for item in self.source:  # the input
            time.sleep(0.004)  # in the generator
            with instrument.record_function("span"):
                time.sleep(0.004)  # in a span
            yield item


def test_another_stage_is_no_part_of_a_line_and_a_users_span_is():
    prof = profiled(Pairs(IterableWrapper(range(50)).map(load)))
    assert_lines_slept(prof, "Pairs", {"in the generator": 4, "in a span": 4})
    assert_lines_slept(prof, "Mapper(load)", {"in the helper": 6, "in load": 2})
    own = sorted(
        call.duration_ns - sum(e.duration_ns for e in call.cpu_children if e.name != "span")
        for call in prof.function_events
        if call.name == "Pairs"
    )
    sums = sums_of(prof, "Pairs")
    assert sums.traced_ns <= sum(own[-sums.traced_calls :])


def batches():
    for number in range(40):
        yield load(number)


@pytest.mark.parametrize(
    "make",
    [
        lambda: instrument.iterate(batches()),
        lambda: IterableWrapper(range(60)).parallel_map(load, workers=2),
        lambda: IterableWrapper(range(60)).parallel_map(load, workers=2, kind="process"),
    ],
)
def test_plain_generators_and_pools_have_lines(make):
    texts = {comment_at(line.file, line.line) for line in profiled(make()).stages()[-1].lines}
    assert "in the helper" in texts


LIBRARY = """
import time
class Transform:
    def __call__(self, item):
        time.sleep(self.seconds)
class Blur(Transform):
    seconds = 0.006
class Flip(Transform):
    seconds = 0.002
class Compose:
    def __init__(self, transforms):
        self.transforms = transforms
    def __call__(self, item):
        for transform in self.transforms:
            transform(item)
"""


def test_a_composed_transform_is_divided_among_its_members():
    library = {}
    exec(compile(LIBRARY, os.path.join(os.path.dirname(os.__file__), "vision.py"), "exec"), library)
    chain = library["Compose"]([library["Flip"](), library["Blur"](), load])
    prof = profiled(IterableWrapper(range(40)).map(lambda item: chain(item)).named("chain"))
    assert_lines_slept(prof, "chain", {"Blur": 6, "Flip": 2, "in the helper": 6, "in load": 2})


INSTALLED = {
    "tables/__init__.py": """
from tables.rows import format_rows
def get(item):
    return format_rows(item)
""",
    "tables/rows.py": """
import pictures
def format_rows(item):
    return decode(item)
def decode(item):
    return pictures.load(2)
""",
    "pictures.py": """
import time
def load(depth):
    return load(depth - 1) if depth else time.sleep(0.005)
""",
}


@pytest.fixture
def tables(tmp_path, monkeypatch):
    """As `pip install --target` leaves it, in a folder that joins the path while recording."""
    sources = INSTALLED | {"tables-1.dist-info/RECORD": "".join(f"{n},,\n" for n in INSTALLED)}
    sources["mine.py"] = "import tables\ndef read(item):\n    return tables.get(item)"
    for name, source in sources.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
    yield lambda name: monkeypatch.syspath_prepend(tmp_path) or importlib.import_module(name)
    for name in ("tables", "tables.rows", "pictures", "mine"):
        sys.modules.pop(name, None)


def test_a_librarys_line_says_what_it_spends_its_time_in(tables):
    prof = profiled(IterableWrapper(range(40)).map(tables("tables").get).named("get"))
    assert "return format_rows(item)" in [line.text for line in prof.stages()[-1].lines]
    under = {tuple(name.split(":")[1:3]): name for name in tallied(prof, "get", UNDER)}
    callers = [("tables.rows", "format_rows"), ("tables.rows", "decode"), ("pictures", "load")]
    assert sorted(under, key=lambda each: int(under[each].partition(":")[0])) == callers
    assert min(tallied(prof, "get", UNDER).values()) >= least_ns(0.005)


def test_a_library_on_the_path_is_not_the_programs_but_a_file_beside_it_is(tables):
    with instrument.profile() as prof:
        list(IterableWrapper(range(40)).map(tables("mine").read))
    lines = prof.stages()[-1].lines
    assert {os.path.basename(each.file) for each in lines} == {"mine.py"}
    assert ("return tables.get(item)", None) in [(each.text, each.inside) for each in lines]


def test_tiny_calls_are_seldom_traced():
    prof = profiled(IterableWrapper(range(300_000)).map(lambda item: item), mode="summary")
    assert 0 < traced(prof) < 9000  # the gaps grow with the samples, however slow the machine


def test_calls_that_overlap_are_traced_one_at_a_time():
    crowd, waves = threading.Barrier(32), 10

    def fetch(item):
        crowd.wait()
        time.sleep(0.01)

    prof = profiled(IterableWrapper(range(32 * waves)).parallel_map(fetch, 32))
    assert 0 < traced(prof) <= 2 * waves


@pytest.mark.parametrize("sample_lines", [True, False])
def test_a_traced_call_is_no_straggler(sample_lines):
    """Only what a call took beyond the mean is set apart, so each outlasts the one before."""
    ends = [time.perf_counter() - 0.005] * 2

    def outlast(item):
        time.sleep(1.05 * (time.perf_counter() - ends[-2]))
        ends.append(time.perf_counter())

    pipe = IterableWrapper(range(8)).map(outlast).named("outlast")
    prof = profiled(pipe, sample_lines=sample_lines)
    kept = [each.duration_ns for each in site_of(prof, "outlast").totals.slowest]
    longest = sorted(row["self_ns"] for row in rows(prof, name="outlast"))[-len(kept) :]
    assert bool(traced(prof)) == (sum(kept) < sum(longest)) == sample_lines


def test_lines_can_be_switched_off_by_any_open_profile():
    with instrument.profile() as outer:
        inner = profiled(IterableWrapper(range(20)).map(load), sample_lines=False)
    assert traced(inner) == traced(outer) == 0 and inner.stages()[-1].lines == []


def test_the_program_sees_no_trace_function_and_gets_its_own_errors():
    def check(item):
        time.sleep(0.001)
        assert sys.gettrace() is None
        if item % 2:
            raise KeyError(item)

    with instrument.profile() as prof:
        for item in range(60):
            with pytest.raises(KeyError, match=str(2 * item + 1)):
                list(IterableWrapper([0, 0, 2 * item + 1]).map(check))
    assert traced(prof) and sys.gettrace() is None


def test_a_debugger_or_coverage_keeps_its_trace_function():
    def debugger(frame, event, argument):
        return None

    def attach(item):
        sys.settrace(debugger)
        time.sleep(0.001)

    try:
        for _ in range(20):  # now and then within a traced call
            sys.settrace(None)
            with instrument.profile() as prof:
                for _ in IterableWrapper(range(12)).map(attach):
                    assert sys.gettrace() is debugger
                    sys.settrace(None)
            assert traced(prof) == 0
        sys.settrace(debugger)
        assert traced(profiled(IterableWrapper(range(20)).map(load))) == 0
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(None)


def test_a_frame_that_a_library_keeps_costs_at_most_a_sample():
    library, kept = {}, []
    source = "import sys\ndef keep(kept):\n    kept.append(sys._getframe())"
    exec(compile(source, os.path.join(os.path.dirname(os.__file__), "keeps.py"), "exec"), library)

    def work(item):
        library["keep"](kept)
        time.sleep(0.004)  # afterwards

    prof = profiled(IterableWrapper(range(80)).map(work))
    kept.clear()
    assert_lines_slept(prof, "Mapper(work)", {"afterwards": 4})
    assert sys.gettrace() is None


SCRIPT = """
import sys, time
from datapipes import IterableWrapper

def fetch(item):
    time.sleep(len("https://me:secret@example.com/a?sig=secret\\x1b") / 1e4)  # \x1b[2J

if __name__ == "__main__":
    numbers = IterableWrapper(range(40))
    list(numbers.parallel_map(fetch, workers=1, kind="process", start_method=sys.argv[1]))
"""


def recorded(tmp_path, *flags, start_method="fork"):
    (tmp_path / "job.py").write_text(SCRIPT)
    result = pipespan("run", *flags, "job.py", start_method, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    return result.stderr, next(tmp_path.glob("*.parquet"))


@pytest.mark.parametrize("start_method", ["fork", "spawn", "forkserver"])
def test_a_file_has_the_lines_without_the_source_and_without_secrets(tmp_path, start_method):
    report, path = recorded(tmp_path, start_method=start_method)
    (tmp_path / "job.py").unlink()
    linecache.clearcache()
    (text,) = [e.text for e in export.read_parquet(path).stages()[-1].lines if e.line == 6]
    assert text == 'time.sleep(len("...") / 1e4)' and "\x1b" not in report
    assert export.read_parquet(path).report() in report
    stages = json.loads(pipespan("report", "--json", path).stdout)["stages"]
    assert 6 in [each["line"] for each in stages[-1]["lines"]]
    assert not any(b"secret" in e.read_bytes() for e in tmp_path.rglob("*") if e.is_file())


def test_the_command_can_switch_lines_off(tmp_path):
    assert traced(export.read_parquet(recorded(tmp_path, "--no-sample-lines")[1])) == 0


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_with_lines_reaches_a_worker_under_the_command(tmp_path, start_method):
    report, path = recorded(tmp_path, "--with-lines", start_method=start_method)
    for text in (report, export.read_parquet(path).dump_string()):
        (row,) = [line.split() for line in text.splitlines() if "time.sleep" in line]
        assert row[:2] == ["6", "40"]
    assert "secret" not in report and "\x1b" not in report


def test_a_stage_keeps_its_lines_although_its_inner_stages_have_too_many(tmp_path, monkeypatch):
    (tmp_path / "long_function.py").write_text("def run(item):\n" + "    item += 1\n" * 600)
    monkeypatch.syspath_prepend(tmp_path)
    inner = IterableWrapper(range(300)).map(importlib.import_module("long_function").run)
    del sys.modules["long_function"]
    prof = profiled(inner.map(load))
    assert_lines_slept(prof, "Mapper(load)", {"in the helper": 6, "in load": 2})
