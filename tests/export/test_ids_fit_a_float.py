"""pandas makes floats of a column with nulls, and JavaScript of every number."""

import json
import pickle
from pathlib import Path

import pandas
import pytest

import export
import instrument
from datapipes import IterableWrapper
from instrument.base import topology
from instrument.writing import files

IDS = ("span_id", "parent_id", "link_id", "stage_id")
STORED = sorted((Path(__file__).parent / "stored").glob("*/run"))


def recorded(name="job", **options):
    with instrument.profile(**options) as prof, instrument.record_function(name):
        list(
            IterableWrapper(range(20)).parallel_map(abs, 1, "process", start_method="fork").batch(5)
        )
    return prof


def assert_joins(prof, spans):
    """`spans` is its table in pandas."""
    assert spans.span_id.is_unique and all(0 <= spans[name].max() < 2**53 for name in IDS)
    for column in ("parent_id", "link_id"):
        joined = spans.merge(spans, left_on=column, right_on="span_id")
        assert len(joined) == spans[column].notna().sum() > 0
    assert {event.id for event in prof.events()} == set(spans.span_id)


def relations(*profiles):
    """Which span is whose parent or source, told without ids."""
    found = []
    for events in (prof.events() for prof in profiles):
        for event in events:
            spans = (event, event.cpu_parent, events.by_id(event.link_id))
            found.append(str([each and (each.name, each.pid, each.start_ns) for each in spans]))
    return sorted(found)


def test_parquet_and_arrow_join_in_pandas(tmp_path):
    prof = recorded()
    assert_joins(prof, pandas.read_parquet(export.to_parquet(prof, tmp_path / "run.parquet")))
    assert_joins(prof, pandas.read_parquet(export.to_parquet(prof, f"{tmp_path}/parts/")))
    assert_joins(prof, export.to_arrow(prof).to_pandas())


@pytest.mark.parametrize("run", STORED, ids=lambda path: path.parent.name)
def test_so_does_what_earlier_releases_stored(run):
    for prof in (instrument.load(run), export.read_parquet(run.with_suffix(".parquet"))):
        assert_joins(prof, export.to_arrow(prof).to_pandas())


def test_no_number_in_a_trace_is_rounded(tmp_path):
    with instrument.profile() as prof:
        instrument.begin("loose").end()
        list(IterableWrapper(range(9)).prefetch(2))
    export.to_chrome_trace(prof, tmp_path / "trace.json")
    text = (tmp_path / "trace.json").read_text()
    assert json.loads(text) == json.loads(text, parse_int=float)
    (id,) = {e["id2"]["local"] for e in json.loads(text)["traceEvents"] if "id2" in e}
    assert prof.events().by_id(int(float(id))).name == "loose"


@pytest.mark.parametrize("low_bits", [1 << 40, 2**53 - 10], ids=["alike", "wrapping"])
def test_processes_whose_low_bits_meet_stay_apart(tmp_path, monkeypatch, low_bits):
    runs = []
    for number, name in enumerate("abc", 1):
        # Workers differ from their parent, and meet each other.
        def meeting(number=number):
            is_worker = topology.worker() is not None
            return (number << 53) + ((1 << 45) if is_worker else low_bits)

        monkeypatch.setattr(files, "_first_id", meeting)
        runs.append(recorded(name, directory=tmp_path / "runs" / name))
        export.to_parquet(runs[-1], f"{tmp_path}/parts/")
    merged = instrument.load(tmp_path / "runs")
    two = instrument.load(tmp_path / "runs/a", tmp_path / "runs/b")
    apart = [export.to_parquet(e, tmp_path / f"{n}.parquet") for n, e in enumerate([two, runs[2]])]
    for prof in (
        merged,
        pickle.loads(pickle.dumps(merged)),
        export.read_parquet(tmp_path / "parts"),
        export.read_parquet(apart),
    ):
        assert_joins(prof, export.to_arrow(prof).to_pandas())
        assert relations(prof) == relations(*runs)
