import errno
import os
import pty
import subprocess
import sys
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from workloads import identity, items, nap, rows

import export
import instrument
from _native.journal.totals import JOURNAL_VERSION
from datapipes import IterableWrapper
from export.parquet_writer import FORMAT_VERSION
from instrument.reading import runs


@pytest.fixture(scope="module")
def prof():
    pipe = IterableWrapper(range(60)).with_key(str).parallel_map(nap, 2, "process").batch(4)
    options = {"record_shapes": True, "with_stack": True}
    with instrument.profile(**options) as prof, instrument.tags(note='é😀"'):
        for _ in pipe:
            with instrument.record_function("train", "args"):
                time.sleep(0.001)
    return prof


def ordered(profile):
    return sorted(rows(profile), key=lambda row: row["span_id"])


@pytest.mark.parametrize(
    "target", ["{}/a.parquet", "{}/parts/", "file://{}/a.parquet", "file://{}/d"]
)
def test_it_reads_back_the_same_however_often_it_is_written(prof, tmp_path, target):
    for _ in range(2):
        path = export.to_parquet(prof, target.format(tmp_path))
    stored = export.read_parquet(path, path)
    assert stored.stages() == prof.stages() and stored.report() == prof.report()
    assert stored.diagnose().to_dict() == prof.diagnose().to_dict()
    assert ordered(stored) == ordered(prof)
    assert len([each for each in tmp_path.rglob("*") if each.is_file()]) in (1, 3)


def test_any_reader_gets_the_table_of_to_arrow(prof, tmp_path):
    path = export.to_parquet(prof, tmp_path / "a.parquet")
    assert pq.read_table(path).equals(export.to_arrow(prof))


def test_row_groups_stream(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "BATCH_ROWS", 10_000)
    with instrument.profile() as prof:
        list(IterableWrapper(range(50_000)).map(identity))
    metadata = pq.read_metadata(export.to_parquet(prof, tmp_path / "a.parquet"))
    assert metadata.num_rows == 100_002 and metadata.num_row_groups > 10


@pytest.mark.parametrize("options", [{"enabled": False}, {"mode": "summary"}, {"max_bytes": 1}])
def test_totals_and_dropped_survive_without_spans(tmp_path, options):
    with instrument.profile(**options) as prof:
        list(IterableWrapper(range(9000)))
    stored = export.read_parquet(export.to_parquet(prof, tmp_path / "a.parquet"))
    assert (stored.stages(), stored.dropped) == (prof.stages(), prof.dropped)
    assert len(stored.function_events) == len(prof.function_events)


def test_ranks_merge_and_clashing_names_are_told_apart(tmp_path, monkeypatch):
    for rank, source in enumerate([IterableWrapper([1]), IterableWrapper([1]).batch(1)]):
        monkeypatch.setenv("RANK", str(rank))
        with instrument.profile() as prof:
            list(source.map(identity))
        export.to_parquet(prof, tmp_path)
    merged = export.read_parquet(tmp_path)
    assert items(merged)["IterableWrapper"] == 2
    mappers = {(r["name"], r["stage_id"]) for r in rows(merged) if r["name"].startswith("Mapper")}
    assert mappers == {(s.name, s.stage_id) for s in merged.stages() if "Mapper" in s.name}
    assert len(dict(mappers)) == 2


def test_with_no_path_each_call_makes_a_new_file(prof, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert {export.to_parquet(prof), export.to_parquet(prof)} == set(tmp_path.iterdir())
    assert len(os.listdir()) == 2


def test_a_failed_export_leaves_the_old_file_and_nothing_else(prof, tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match=r"missing/a\.parquet"):
        export.to_parquet(prof, tmp_path / "missing/a.parquet")
    (tmp_path / "a.parquet").write_text("old")

    def fail(*_):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(pq.ParquetWriter, "add_key_value_metadata", fail)
    with pytest.raises(OSError, match="full"):
        export.to_parquet(prof, tmp_path / "a.parquet")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.parquet": "old"}


def test_wrong_files_get_a_clear_error(prof, tmp_path):
    good = export.to_parquet(prof, tmp_path / "good.parquet")
    table, path = pq.read_table(good), tmp_path / "bad.parquet"

    def with_metadata(**changes):
        changes = {f"pipespan.{name}".encode(): value for name, value in changes.items()}
        pq.write_table(table.replace_schema_metadata(table.schema.metadata | changes), path)

    for write, reason in [
        (lambda: path.write_bytes(good.read_bytes()[:-50]), "cannot be read as a profile"),
        (lambda: pq.write_table(pa.table({"a": [1]}), path), "pipespan did not write it"),
        (lambda: with_metadata(format_version="99"), "version 99 is newer.*upgrade"),
        (lambda: with_metadata(totals='{"processes": [{"cores": "x"}]}'), "cores should be"),
    ]:
        write()
        with pytest.raises(ValueError, match=rf"bad\.parquet.*{reason}"):
            export.read_parquet(path)
    with pytest.warns(instrument.ProfilingWarning, match=r"bad\.parquet"):
        assert export.read_parquet(tmp_path).stages() == prof.stages()


@pytest.mark.parametrize("terminal", [False, True])
def test_a_long_export_shows_a_bar_on_a_terminal_only(tmp_path, terminal):
    source = """if True:
        import export.progress, instrument
        export.progress.SECONDS_BEFORE_A_BAR = 0
        with instrument.profile() as prof:
            instrument.begin("a").end()
        export.to_parquet(prof)
    """
    reader, writer = pty.openpty() if terminal else os.pipe()
    size = {"TQDM_NCOLS": "80", "TQDM_NROWS": "24"}
    subprocess.run(
        [sys.executable, "-c", source], stderr=writer, cwd=tmp_path, env=os.environ | size
    )
    os.write(writer, b".")
    assert (b"exporting" in os.read(reader, 9999)) == terminal
    os.close(reader), os.close(writer)


def test_an_export_leaves_the_start_method_open_and_no_thread_behind(tmp_path):
    source = """if True:
        import export, instrument, multiprocessing, threading
        with instrument.profile() as prof:
            instrument.begin("a").end()
        before = threading.enumerate()
        export.to_parquet(prof)
        print(multiprocessing.get_start_method(allow_none=True), threading.enumerate() == before)
    """
    printed = subprocess.check_output([sys.executable, "-c", source], cwd=tmp_path, text=True)
    assert printed.split() == ["None", "True"]


@pytest.mark.parametrize("version", range(1, max(JOURNAL_VERSION, FORMAT_VERSION) + 1))
def test_every_format_version_still_opens_whole(version):
    """Each folder holds the same killed run of two processes, as that version stored it."""
    folder = Path(__file__).parent / "stored" / str(version)
    run, stored = instrument.load(folder / "run"), export.read_parquet(folder / "run.parquet")
    assert ordered(run) == ordered(stored) and run.stages() == stored.stages()
    assert items(run) == {
        "IterableWrapper": 2300,
        "IterableWrapper#2": 6,
        "ParallelMapper(decode)": 6,
        "Batcher": 3,
    }
    sent = len(rows(run, name="ParallelMapper(decode) send"))
    assert sent == (0 if version == 1 else 6)
    assert len(run.function_events) == 2330 + sent and run.dropped == 0
    assert [row["item"] for row in rows(run, name="IterableWrapper")] == list(range(2301))
    work = rows(run, name="decode", worker=0, tags='{"split":"train"}')
    assert [(row["key"], row["step"]) for row in work] == [
        (key, n // 2) for n, key in enumerate("abcdef")
    ]
    assert [row["name"] for row in rows(run, outcome="open")] == ["killed"]
    assert [row["name"] for row in rows(run, error="KeyError")] == ["failed"]
    assert len(rows(run, name="step", args="args")) == 3
