"""What a release stored opens whole."""

import shutil

import pytest
from released import pipelines, stored
from released.changes import assert_kept

import export
import instrument

PROFILES = {
    "run": (instrument.load, "trace"),
    "trace.parquet": (export.read_parquet, "trace"),
    "summary.parquet": (export.read_parquet, "summary"),
}

each_release = pytest.mark.parametrize("release", stored.RELEASES, ids=lambda path: path.name)


def test_every_release_is_found():
    assert [release.name for release in stored.RELEASES] == ["198bd9a", "f48e9ee"]


@pytest.fixture
def copy_here(tmp_path, monkeypatch):
    """The stored paths are relative, and a faulty reader must not alter the originals."""
    monkeypatch.chdir(tmp_path)
    return lambda folder: shutil.copytree(folder, folder.name)


def with_short_ids(expected):
    """Readers give the low 53 bits of each id, so the same spans have the same parents."""

    def short(ids):
        return [each and each % 2**53 for each in ids]

    spans, events = expected["spans"], expected["events"]
    spans |= {name: short(spans[name]) for name in ("span_id", "parent_id", "link_id")}
    events |= {name: short(events[name]) for name in ("id", "cpu_parent")}
    order = sorted(range(len(spans["span_id"])), key=spans["span_id"].__getitem__)
    return expected | {"spans": {name: [spans[name][at] for at in order] for name in spans}}


@each_release
@pytest.mark.parametrize("name", PROFILES)
def test_a_profile_has_all_its_spans_and_totals(release, name, tmp_path):
    read, contents = PROFILES[name]
    prof, expected = read(release / name), with_short_ids(stored.expected(release, contents))
    assert_kept(expected, stored.contents(prof))
    assert "Mapper(decode)" in prof.report()
    again = export.read_parquet(export.to_parquet(prof, tmp_path / "again.parquet"))
    assert_kept(expected, stored.contents(again))


@each_release
def test_a_cache_is_read_and_not_made_again(release, copy_here):
    def make(name):
        pytest.fail(f"{name} was made again")

    copy_here(release / "cache")
    copy_here(release / "extracted")
    assert_kept(stored.expected(release, "cache"), stored.files_from(pipelines.cached(make)))
