"""report, export and diff, and what they make of files that are not profiles."""

import gzip
import json
import os
import shutil
import struct
import subprocess
import time
from importlib.metadata import version

import made_up
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from command import items, pipespan, refused

import export
import instrument
from datapipes import IterableWrapper

HOSTILE = "evil\x1b[2J\x07\r\x9bé"


def record(directory, name="heavy"):
    def heavy(item):
        time.sleep(0.002)
        return item

    pipe = IterableWrapper(range(20)).map(int).named("light").map(heavy).named(name)
    with instrument.profile(directory=directory) as prof:
        list(pipe)
    return prof


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    prof = record(folder / "fast")
    export.to_parquet(prof, folder / "fast.parquet")
    export.to_parquet(prof, f"{folder}/dataset/")
    record(folder / "again")
    record(folder / "hostile", name=HOSTILE)
    return folder


@pytest.mark.parametrize(
    "paths", [["fast"], ["fast.parquet"], ["dataset"], ["fast", "fast.parquet", "dataset"]]
)
def test_every_kind_of_source_gives_the_librarys_report(runs, paths):
    result = pipespan("report", *paths, cwd=runs)
    assert result.stdout == instrument.load(runs / "fast").report() + "\n"
    assert (result.returncode, result.stderr) == (0, "")


def test_json_has_the_diagnosis_and_the_stages_of_several_sources(runs):
    answer = json.loads(pipespan("report", "--json", "again", "fast.parquet", cwd=runs).stdout)
    (heavy,) = (stage for stage in answer["stages"] if stage["name"] == "heavy")
    assert heavy["items"] == 40 and heavy["ms_per_step"] > 2


def costing(path, heavy, light=0.001, name="heavy"):
    """A made-up run's file."""
    root = made_up.read(made_up.work(name, blocked=heavy, inputs=["light"]), heavy + light, 0)
    return export.to_parquet(made_up.profile([root, made_up.work("light", light)]), path)


def test_json_has_the_verdict(tmp_path):
    answer = json.loads(pipespan("report", "--json", costing(tmp_path / "a.parquet", 2)).stdout)
    assert (answer["starved"], answer["bottleneck"]) == (True, "heavy")


def test_version():
    assert pipespan("--version").stdout == f"pipespan {version('pipespan')}\n"


def test_each_format_is_exported(runs, tmp_path):
    for args in (
        ["a.parquet"],
        ["-o", "a.html"],
        ["a.json.gz"],
        ["-o", "a.bin", "--format", "folded"],
    ):
        assert pipespan("export", runs / "fast", *args, cwd=tmp_path).returncode == 0
    assert items(export.read_parquet(tmp_path / "a.parquet"))["heavy"] == 20
    assert (tmp_path / "a.html").read_text().lower().startswith("<!doctype html")
    trace = json.loads(gzip.decompress((tmp_path / "a.json.gz").read_bytes()))
    assert any(event.get("name") == "heavy" for event in trace["traceEvents"])
    folded = pipespan("export", runs / "fast", "-o", "-", "-f", "folded").stdout
    assert "heavy;light" in folded and folded == (tmp_path / "a.bin").read_text()


def test_export_refuses_what_it_cannot_or_must_not_write(runs, tmp_path):
    for name in ("a.parquet", "b.parquet"):
        shutil.copy(runs / "fast.parquet", tmp_path / name)
    for args, words in (
        (["b.parquet"], "may be an input"),
        (["-o", "a.parquet", "-f", "html"], "is being read"),
        (["out.xyz"], "--format"),
        (["missing/out.html"], "missing/out.html"),
    ):
        refused(pipespan("export", "a.parquet", *args, cwd=tmp_path), words)
    kept = [path.read_bytes() for path in tmp_path.iterdir()]
    assert kept == [(runs / "fast.parquet").read_bytes()] * 2


def test_diff_has_the_times_of_real_runs(runs):
    result = pipespan("diff", "fast.parquet", "again", cwd=runs)
    (row,) = [line.split() for line in result.stdout.splitlines() if line.startswith("heavy")]
    assert result.returncode == 0 and all(float(ms.replace(",", "")) > 2 for ms in row[1:3])


def test_diff_fails_only_for_a_slowdown_above_the_limit(tmp_path):
    fast, slow = costing(tmp_path / "fast.parquet", 2), costing(tmp_path / "slow.parquet", 4)
    slower = pipespan("diff", fast, slow, "--fail-above", 99)
    assert slower.returncode == 1 and "heavy (+100%" in slower.stderr and "ms/step" in slower.stdout
    faster = pipespan("diff", slow, fast, "--fail-above", 10, "--per", "item")
    assert faster.returncode == 0 and "ms/item" in faster.stdout
    assert pipespan("diff", fast, slow, "--fail-above", 101).returncode == 0


def test_diff_passes_over_a_negligible_stage(tmp_path):
    old, new = costing(tmp_path / "a.parquet", 30), costing(tmp_path / "b.parquet", 30, light=1)
    result = pipespan("diff", old, new, "--fail-above", 100)
    assert result.returncode == 0, result.stdout
    assert any("light" in line and "negligible" in line for line in result.stdout.splitlines())


def test_diff_catches_a_slow_stage_under_a_new_name(tmp_path):
    old, new = costing(tmp_path / "a.parquet", 2), costing(tmp_path / "b.parquet", 30, name="other")
    result = pipespan("diff", old, new, "--fail-above", 50)
    assert result.returncode == 1 and "(all stages)" in result.stderr
    assert "only in A" in result.stdout and "only in B" in result.stdout


def test_diff_does_not_pass_what_it_cannot_compare(runs, tmp_path):
    with instrument.profile(directory=tmp_path):
        list(IterableWrapper(range(2)).named("other"))
    refused(pipespan("diff", runs / "fast", tmp_path, "--fail-above", 5), "no stage in common")
    refused(pipespan("diff", runs / "fast", tmp_path, "--per", "step"), "too few steps")


@pytest.fixture(scope="module")
def wrong(runs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wrong")
    (folder / "empty").mkdir()
    (folder / "notes.txt").write_text("not a profile")
    (folder / "cut.parquet").write_bytes((runs / "fast.parquet").read_bytes()[:-100])
    table = pa.table({"a": [1]})
    pq.write_table(table, folder / "foreign.parquet")
    newer = table.replace_schema_metadata({"pipespan.format_version": "999"})
    pq.write_table(newer, folder / "newer.parquet")
    journal = next((runs / "fast").glob("*.totals")).read_bytes()
    for name, data in (
        ("cut", journal[:1000]),
        ("newer", journal[:8] + struct.pack("q", 999) + journal[16:]),
    ):
        (folder / name).mkdir()
        (folder / name / "a.totals").write_bytes(data)
    return folder


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["report", "missing"], "No such file"),
        (["top", "empty"], "no journal"),
        (["report", "notes.txt"], "cannot be read as a profile"),
        (["export", "cut.parquet", "out.html"], "cannot be read as a profile"),
        (["diff", "foreign.parquet", "foreign.parquet"], "pipespan did not write it"),
        (["report", "newer.parquet"], "upgrade pipespan"),
        (["where", "cut"], "cut off"),
        (["top", "newer"], "upgrade pipespan"),
        (["report", "--nonsense"], "pipespan report --help"),
    ],
)
def test_a_wrong_file_gets_one_line(wrong, args, cause):
    refused(pipespan(*args, cwd=wrong), args[1], cause)


def test_one_damaged_journal_among_sound_ones_is_a_warning(runs, wrong):
    result = pipespan("report", runs / "fast", wrong / "cut")
    assert result.returncode == 0 and "heavy" in result.stdout
    (line,) = result.stderr.splitlines()
    assert "warning" in line and "cut off" in line


@pytest.mark.parametrize(
    "args",
    [["report", "hostile"], ["diff", "fast", "hostile"], ["top", "hostile"], ["top", HOSTILE]],
)
def test_users_text_cannot_drive_the_terminal(runs, args):
    result = pipespan(*args, cwd=runs, text=False, env={"PYTHONIOENCODING": "ascii"})
    text = (result.stdout + result.stderr).decode()
    assert "evil\\x1b[2J" in text and text.replace("\n", "").isprintable()


def test_a_closed_pipe_is_quiet(runs):
    closed, pipe = os.pipe()
    os.close(closed)
    result = pipespan(
        "report", runs / "fast", capture_output=False, stdout=pipe, stderr=subprocess.PIPE
    )
    os.close(pipe)
    assert (result.returncode, result.stderr) == (141, "")
