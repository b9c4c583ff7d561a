"""What a snapshot cannot see: the signatures of compiled code, and what the variables do."""

from concurrent.futures import Future

from command import pipespan

import export
import instrument
from datapipes import IterDataPipe

PROGRAM = """
from _native.system import clock  # nothing public says which clock is in use
from datapipes import IterableWrapper

list(IterableWrapper(range(20_000)))
print(clock.source())
"""


def test_compiled_functions_take_the_same_arguments():
    class Keyed(IterDataPipe):
        def __iter__(self):
            instrument.set_key(key="a", number=1)
            yield
            instrument.set_key("b", 2)
            yield
            instrument.set_key("c", 3, counting=True)
            yield from (None, None)

    future = Future()
    future.set_result(None)
    with instrument.profile() as prof:
        with instrument.record_function(name="named", args="x"), instrument.Span("placed", "y"):
            pass
        instrument.begin(name="begun").end()
        assert instrument.begin("awaited", 1, 2).end_on(future=future) is future
        list(Keyed())
    events = [event for event in prof.events() if event.outcome == "ok"]
    assert [event.name for event in events[:4]] == ["named", "placed", "begun", "awaited"]
    assert [event.args for event in events[:2]] == ["x", "y"]
    assert [event.sample_key for event in events[4:]] == ["a:1", "b:2", "c:3", "c:4"]


def run(folder, **variables):
    (folder / "program.py").write_text(PROGRAM)
    result = pipespan("run", "program.py", cwd=folder, env={"PIPESPAN_DIR": "runs", **variables})
    assert result.returncode == 0, result.stderr
    (path,) = (folder / "runs").glob("pipespan-*.parquet")
    prof = export.read_parquet(path)
    assert [row.items for row in prof.stages()] == [20_000]
    return prof, result.stdout.strip()


def test_variables_choose_the_directory_the_mode_and_the_clock(tmp_path):
    prof, clock = run(tmp_path, PIPESPAN_MODE="summary", PIPESPAN_CLOCK="monotonic")
    assert (len(prof.events()), prof.dropped, clock) == (0, 0, "monotonic")


def test_a_variable_limits_the_journal(tmp_path):
    prof, _ = run(tmp_path, PIPESPAN_MAX_BYTES="1")
    assert prof.dropped > 0
