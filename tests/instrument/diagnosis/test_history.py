"""A real run's past: in summary mode, through Parquet, in workers, and in bounded room."""

import itertools
import json
import pickle
import time

import pytest
from booking import least_ns, site_of
from command import pipespan
from workloads import identity, nap

import export
import instrument
from datapipes import IterableWrapper
from instrument.diagnosis.scope import gained
from instrument.reading.history import History


def slower_from_40(item):
    return nap(item, 0.02 * (item >= 40))


@pytest.mark.parametrize(
    ("mode", "mapped"),
    [
        ("summary", lambda pipe: pipe.map(slower_from_40)),
        ("trace", lambda pipe: pipe.parallel_map(slower_from_40, 1, "process")),
    ],
)
def test_a_slowdown_falls_in_its_own_windows_and_is_stored(mode, mapped, tmp_path):
    with instrument.profile(mode=mode, directory=tmp_path / "run") as prof:
        for _ in mapped(IterableWrapper(range(70))).named("read"):
            time.sleep(0.005)
    history = prof.history()
    stage = site_of(prof, "read")
    assert len(history) > 2
    for window in history:
        taken, made = (gained(each, 0, window.end_ns) for each in (stage, stage.work or stage))
        assert taken.items == window.first_step + window.steps
        assert made.self_ns >= (made.items - 40) * least_ns(0.02)
    assert gained(stage.work or stage, 0, history[0].end_ns).items < made.items == 70
    assert sum(each.steps for each in history) == 70
    for earlier, later in itertools.pairwise(history):
        assert (earlier.end_ns, earlier.first_step + earlier.steps) == (
            later.start_ns,
            later.first_step,
        )
    path = export.to_parquet(prof, tmp_path / "run.parquet")
    loaded = instrument.load(tmp_path / "run")
    for copy in (export.read_parquet(path), pickle.loads(pickle.dumps(prof)), loaded):
        assert copy.history() == history and copy.report() == prof.report()
    printed = json.loads(pipespan("report", "--json", path).stdout)["history"]
    assert [each["start_ns"] for each in printed] == [each.start_ns for each in history]


def test_a_cold_first_epoch_in_workers_that_start_anew(tmp_path):
    def cached(item):
        if not (tmp_path / str(item)).exists():
            nap((tmp_path / str(item)).touch(), 0.02)

    pipe = IterableWrapper(range(16)).parallel_map(cached, 1, "process", start_method="fork")
    pipe = pipe.named("read")
    with instrument.profile(mode="summary") as prof:
        for _ in range(3):
            for _ in pipe:
                time.sleep(0.005)
    passes = prof.diagnose().passes
    worked = [each.root.work.totals.sums for each in passes]
    assert [each.steps for each in passes] == [each.items for each in worked] == [16] * 3
    assert worked[0].self_ns >= 16 * least_ns(0.02)
    assert sum(each.self_ns for each in worked) == site_of(prof, "read").work.totals.sums.self_ns


def test_the_room_does_not_grow_with_the_run(tmp_path):
    pipe, sizes = IterableWrapper(range(5)).map(identity), []
    with instrument.profile(mode="summary", directory=tmp_path) as prof:
        for _ in range(2):
            for _ in range(200):
                nap(list(pipe), 0.0021)
            sizes.append(sum(path.stat().st_size for path in tmp_path.iterdir()))
    passes = prof.diagnose().passes
    # A counter gets its column when it first moves, which a busy machine can make late.
    assert sizes[1] - sizes[0] <= 24 << 10 and 90 <= len(passes) <= 128
    assert sum(each.steps for each in passes) == 2000
    assert [each.epochs for each in (*passes[:8], passes[-1])] == [1] * 9
    assert sum(each.steps for each in prof.history()) == 2000


def test_a_small_journal_gives_up_detail_and_keeps_its_totals():
    pipe = IterableWrapper(range(30))
    for _ in range(40):
        pipe = pipe.map(identity)
    with instrument.profile(max_bytes=200_000) as prof:
        for _ in pipe:
            time.sleep(0.01)
    assert not prof.capture().processes[0].history.whole
    assert sum(each.steps for each in prof.history()) == 30


def test_no_loop_has_no_history():
    with instrument.profile() as prof, instrument.record_function("step"):
        pass
    assert prof.history() == [] and prof.diagnose().passes == []


@pytest.mark.parametrize(
    "damaged",
    [
        [],
        {"moments": [[1, 2]]},
        {"moments": [["1", 2, None]]},
        {"moments": [[1, 2, None]], "gains": {"a": {"items": []}}},
        {"moments": [[1, 2, None]], "gains": {"a": {"items": [1.5]}}},
        {"moments": [[1, 2, None]], "gains": {"a": {"items": [2**70]}}},
    ],
    ids=str,
)
def test_a_damaged_history_is_a_value_error(damaged):
    with pytest.raises(ValueError):
        History.from_json(damaged)
