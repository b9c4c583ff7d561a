import collections
import gzip
import io
import json
import os
import tempfile

import pyarrow as pa
import pytest
import view_samples as samples
from chrome_traces import Trace, thread
from hypothesis import given
from hypothesis import strategies as st

import export
import instrument
from export.json_columns import encoded
from instrument.base.warning import ProfilingWarning


@pytest.mark.parametrize("name", [name for name in samples.every if name != "summary"])
def test_every_span_is_there_to_the_nanosecond_and_nests(name):
    prof = samples.SAMPLES[name]()
    Trace(prof).check_against(prof)


def test_summary_mode_gives_an_empty_trace_and_says_why():
    with pytest.warns(ProfilingWarning, match="summary"):
        assert Trace(samples.summary()).spans() == []


@pytest.mark.parametrize("rows", [7, 1000])
def test_arrows_cross_each_queue_whatever_the_batches(rows):
    arrows = Trace(samples.in_batches_of(rows, samples.threads())).arrows()
    hops = [
        ("Mapper(str)", "Prefetcher"),
        ("Prefetcher", "decode"),
        ("decode", "ParallelMapper(decode)"),
    ]
    for maker, taker in hops:
        assert sum(maker in source and taker in target for source, target in arrows) == 40


def test_no_arrow_leaves_a_span_that_is_missing():
    def without_work(batch):
        yield batch.filter(pa.array([name != "decode" for name in batch["name"].to_pylist()]))

    assert len(Trace(samples.rewritten(samples.threads(), without_work)).arrows()) == 40


def test_counters_have_each_occupancy():
    rows = export.to_arrow(samples.threads()).to_pylist()
    expected = [(row["name"], row["occupancy"]) for row in rows if row["occupancy"] is not None]
    counters = [(e["name"], e["args"]["ready"]) for e in Trace(samples.threads()).events["C"]]
    assert len(counters) == 80
    assert sorted(counters) == sorted(expected)


def test_processes_and_threads_keep_their_ids_and_names():
    trace, rows = Trace(samples.processes()), export.to_arrow(samples.processes()).to_pylist()
    assert trace.thread_names == {(row["pid"], row["tid"]): row["thread_name"] for row in rows}
    assert len(trace.process_names) > 1
    assert all(f"pid {pid}" in name for pid, name in trace.process_names.items())


def test_hosts_with_the_same_pid_stay_apart():
    trace = Trace(samples.hosts())
    assert sorted("elsewhere" in name for name in trace.process_names.values()) == [False, True]
    tids = [tid for _, tid in trace.thread_names]
    assert len(set(tids)) == len(tids) == 2 * len(Trace(samples.threads()).thread_names)


def test_torch_operators_have_a_track_of_their_own():
    def as_torch(batch):
        scopes = ["torch" if name == "Batcher" else "user" for name in batch["name"].to_pylist()]
        yield samples.replaced(batch, scope=pa.array(scopes).dictionary_encode())

    trace = Trace(samples.rewritten(samples.threads(), as_torch))
    tracks = {e["name"]: trace.thread_names[thread(e)] for e in trace.events["X"]}
    assert (tracks["Batcher"], tracks["Prefetcher"]) == ("MainThread (torch)", "MainThread")


def test_spans_that_may_overlap_are_async():
    names = collections.Counter(e["name"] for e in Trace(samples.overlapping()).events["b"])
    assert names == {"first": 1, "second": 1, "held": 3}


def test_a_killed_run_shows_where_it_was():
    begun = {e["name"]: e["args"] for e in Trace(samples.killed()).events["b"]}
    assert begun.keys() == {"pending", "die"}
    assert begun["die"] == {"item": 5, "outcome": "open", "thread": "MainThread"}


def test_names_keys_and_tags_stay_text():
    trace = Trace(samples.hostile())
    arguments = [event["args"] for event in trace.events["X"]]
    for text in samples.HOSTILE:
        escaped = text.encode("utf-8", "backslashreplace").decode()
        assert escaped in {event["name"] for event in trace.events["X"]}
        assert escaped in {each.get("key") for each in arguments}
    assert samples.HOSTILE[1] in trace.thread_names.values()
    assert samples.HOSTILE[0] in {each.get("tags", {}).get("note") for each in arguments}
    assert any(".py" in line for a in arguments for line in a.get("stack", ()))


def test_a_tag_that_json_lacks_leaves_the_trace_valid():
    with instrument.profile() as prof, instrument.tags(loss=float("nan")):
        instrument.begin("step").end()
    assert "loss" in Trace(prof).events["b"][0]["args"]["tags"]


@given(st.lists(st.none() | st.lists(st.text())), st.integers(0, 3))
def test_columns_are_encoded_as_json_would(values, skipped):
    texts = encoded(pa.array(values, pa.list_(pa.string()))[skipped:]).to_pylist()
    assert [text and json.loads(text) for text in texts] == values[skipped:]


def test_paths_gzip_and_streams_hold_the_same(tmp_path):
    prof = samples.hostile()
    path = export.to_chrome_trace(prof, str(tmp_path / "trace.json"))
    expected = json.loads(path.read_bytes())
    packed = export.to_chrome_trace(prof, tmp_path / "trace.json.gz")
    assert json.loads(gzip.decompress(packed.read_bytes())) == expected
    for stream in (io.StringIO(), io.BytesIO(), tempfile.TemporaryFile("w+", encoding="ascii")):  # noqa: SIM115
        with stream:
            prof.export_chrome_trace(stream)
            stream.seek(0)
            assert json.load(stream) == expected
    assert sorted(os.listdir(tmp_path)) == ["trace.json", "trace.json.gz"]


def test_a_target_that_cannot_be_written_to_is_named():
    with pytest.raises(TypeError, match=r"path_or_stream.*int"):
        export.to_chrome_trace(samples.threads(), 7)
