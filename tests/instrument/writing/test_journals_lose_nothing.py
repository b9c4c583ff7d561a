"""Crashes, forks, full disks and damaged files."""

import multiprocessing
import os
import random
import shutil
import signal
import struct
import subprocess
import sys
import warnings
from collections import Counter

import pytest
from run_files import journal_files
from workloads import counts, eventually, identity, items, names, rows

import export
import instrument
from _native.recording.recorder import current_span_id
from datapipes import IterableWrapper
from instrument import ProfilingWarning, profile, record_function


def disk_use(directory):
    return sum(entry.stat().st_size for entry in os.scandir(directory))


def test_the_oldest_spans_go_at_max_bytes_and_totals_stay_exact():
    with profile(max_bytes=300_000) as prof:
        list(IterableWrapper(range(100_000)).map(identity))
    kept = [row["item"] for row in rows(prof, name="IterableWrapper")]
    assert disk_use(prof.directory) <= 300_000
    assert set(items(prof).values()) == {100_000}
    assert kept == list(range(kept[0], 100_001)) and len(kept) > 2000
    assert prof.dropped + len(prof.function_events) == 200_002
    assert instrument.load(prof.directory).dropped == prof.dropped


def test_inner_profiles_do_not_grow_an_outer_ones_rings_without_bound():
    with profile(max_bytes=200_000) as outer:
        for _ in range(30):
            with profile(max_bytes=200_000):
                list(IterableWrapper(range(5000)))
    rings = [entry for entry in os.scandir(outer.directory) if entry.name.endswith(".spans")]
    assert sum(entry.stat().st_size for entry in rings) <= 2 * 200_000
    assert outer.dropped + len(outer.function_events) == 30 * 5001


def test_distinct_names_meet_a_limit():
    with pytest.warns(ProfilingWarning, match="limit of distinct names"), profile() as prof:
        for number in range(12_000):
            with record_function(f"request {number}"), instrument.tags(request=number):
                pass
    assert len(counts(prof)) == 10_001 and counts(prof)["(other)"] == 2000
    with profile() as later, record_function("request 11999"):
        pass
    assert names(later) == ["request 11999"]


def test_a_directory_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(ProfilingWarning) as caught, profile(directory=tmp_path / "file/run") as prof:
        assert sum(IterableWrapper(range(20_000))) == 199_990_000
    assert len(caught) == 1 and items(prof) == {"IterableWrapper": 20_000}
    assert prof.dropped > 0 and prof.dropped + len(prof.function_events) == 20_001


@pytest.mark.parametrize("room", [0, 100_000, 400_000])
def test_a_disk_that_fills(python, room):
    python(f"""
        import resource, warnings, instrument, pyarrow
        from datapipes import IterableWrapper
        resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, resource.RLIM_INFINITY))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with instrument.profile(directory="run") as prof:
                assert len(list(IterableWrapper(range(90_000)))) == 90_000
                for number in range(300):
                    instrument.begin(str(number)).end()
            assert prof.stages()[0].items == 90_000 and len(prof.key_averages()) == 301
            assert 0 < prof.dropped == 90_301 - len(prof.function_events)
        assert len(caught) == 1, [str(each.message) for each in caught]
    """)


def test_a_directory_deleted_underneath(tmp_path):
    with profile(directory=tmp_path / "run") as prof:
        for item in IterableWrapper(range(20_000)):
            if item == 10_000:
                shutil.rmtree(tmp_path / "run")
    with pytest.warns(ProfilingWarning, match="cannot be read"):
        assert items(prof) == {"IterableWrapper": 20_000} and len(prof.function_events) == 20_001


def test_after_a_fork_each_span_is_there_once_under_its_own_process():
    def fork(item):
        if item == 1:
            pids.append(os.fork())
        return item

    pids = []
    with profile() as prof, warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        with record_function("around"):
            list(IterableWrapper(range(4)).map(fork))
        if not pids[0]:
            os._exit(0)
        assert os.waitpid(pids[0], 0)[1] == 0
    seen = Counter((row["name"], row["pid"] == pids[0]) for row in rows(prof, outcome="ok"))
    assert seen == {
        ("around", False): 1,
        ("IterableWrapper", False): 4,
        ("Mapper(fork)", False): 4,
        ("IterableWrapper", True): 2,
        ("Mapper(fork)", True): 2,
    }
    assert len({row["span_id"] for row in rows(prof)}) == len(rows(prof))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing_children_old_and_new(method):
    context, pipe = multiprocessing.get_context(method), IterableWrapper(range(5))
    with context.Pool(1) as old:
        old.apply(sum, (pipe,))
        with profile() as prof, context.Pool(1) as new:
            assert old.apply(sum, (pipe,)) == new.apply(sum, (pipe,)) == 10
        old.apply(sum, (pipe,))
    assert items(prof) == {"IterableWrapper": 10}
    assert len({row["pid"] for row in rows(prof)} - {os.getpid()}) == 2


DEATHS = ["os.kill(os.getpid(), 9)", "os._exit(1)", "ctypes.string_at(0)"]


@pytest.mark.parametrize("death", DEATHS)
@pytest.mark.parametrize("in_worker", [False, True])
def test_a_crash_keeps_finished_spans_and_shows_the_open_ones(python, tmp_path, death, in_worker):
    stage = 'parallel_map(die, 1, "process", start_method="fork")' if in_worker else "map(die)"
    result = python(
        f"""
        import ctypes, os, instrument
        from datapipes import IterableWrapper
        def die(item):
            with instrument.record_function("inner"):
                if item == 5000:
                    {death}
        instrument.enable(directory="run")
        list(IterableWrapper(range(9000)).{stage}.batch(10))
        """,
        check=False,
    )
    prof = instrument.load(tmp_path / "run")
    assert result.returncode and prof.dropped == 0
    assert counts(prof)["inner"] == len(rows(prof, name="inner", outcome="ok")) == 5000
    expected = {"die", "inner"} if in_worker else {"Batcher", "Mapper(die)", "inner"}
    assert {row["name"] for row in rows(prof, outcome="open")} == expected


def test_a_new_worker_keeps_what_a_killed_one_was_in():
    def die():
        with record_function("fatal"):
            os.kill(os.getpid(), signal.SIGKILL)

    with profile() as prof:
        children = [multiprocessing.get_context("fork").Process(target=die) for _ in range(3)]
        for child in children:
            child.start(), child.join()
    assert [row["pid"] for row in rows(prof, outcome="open")] == [child.pid for child in children]
    assert len(journal_files(prof.directory)) == 4


def test_a_live_run_reads_whole_and_so_does_one_killed_at_any_moment(tmp_path):
    source = """if True:
        import mmap, sys, instrument
        from datapipes import IterableWrapper
        with open(sys.argv[1] + ".count", "r+b") as file:
            count = memoryview(mmap.mmap(file.fileno(), 8)).cast("q")
        instrument.enable(directory=sys.argv[1], max_bytes=400_000)
        for count[0] in IterableWrapper(range(1, 10**12)).map(abs):
            pass
    """
    chance = random.Random(0)
    for attempt in range(5):
        directory, count = tmp_path / str(attempt), tmp_path / f"{attempt}.count"
        count.write_bytes(bytes(8))

        def delivered(count=count):
            return int.from_bytes(count.read_bytes(), sys.byteorder)

        with subprocess.Popen([sys.executable, "-c", source, directory]) as run:
            try:
                eventually(delivered)
                for _ in range(chance.randrange(1, 4)):
                    table = export.to_arrow(instrument.load(directory))
                    assert len(table["span_id"].unique()) == len(table)
            finally:
                run.kill()
        kept = [
            r["item"] for r in rows(instrument.load(directory), name="Mapper(abs)", outcome="ok")
        ]
        assert kept == list(range(kept[0], kept[-1] + 1)) and kept[-1] + 1 >= delivered()


@pytest.mark.parametrize("successors", [0, 1])
def test_a_death_between_storing_a_span_and_freeing_its_slot_gives_it_once(tmp_path, successors):
    def in_a_child(target):
        child = multiprocessing.get_context("fork").Process(target=target)
        child.start(), child.join()
        return child.exitcode

    def die_in_between():
        # No signal can be timed to those nanoseconds, so the slot is put back as it was.
        with record_function("outer"):
            outer = current_span_id()
            with record_function("stored"):
                (path,) = set(tmp_path.glob("*.totals")) - parents
                before = path.read_bytes()
                ids = current_span_id(), outer  # as the journal has them
            slot = struct.pack("qq", *ids)
            with path.open("r+b") as file:
                file.seek(before.index(slot))
                file.write(slot)
            os.kill(os.getpid(), signal.SIGKILL)

    with profile(directory=tmp_path) as prof:
        parents = set(tmp_path.glob("*.totals"))
        assert in_a_child(die_in_between) == -signal.SIGKILL
        for _ in range(successors):  # one takes the journal over
            assert in_a_child(lambda: list(IterableWrapper([1]))) == 0
    assert len(list(tmp_path.glob("*.totals"))) == 2
    assert [row["outcome"] for row in rows(prof, name="stored")] == ["ok"]
    assert [row["outcome"] for row in rows(prof, name="outer")] == ["open"]


@pytest.mark.usefixtures("no_profiling_warning")
def test_a_ring_that_first_wraps_while_it_is_read_is_not_called_damaged(tmp_path):
    with profile(directory=tmp_path, max_bytes=1_000_000):
        list(IterableWrapper(range(5_000)))
        (totals,) = tmp_path.glob("*.totals")
        as_the_reader_saw_them = totals.read_bytes()
        list(IterableWrapper(range(100_000)))
    totals.write_bytes(as_the_reader_saw_them)
    prof = instrument.load(tmp_path)
    assert 0 < prof.dropped == 5_001 - len(prof.function_events)


def test_torn_and_foreign_files_are_named_and_the_rest_loads(tmp_path):
    for _ in range(2):
        with profile(directory=tmp_path):
            list(IterableWrapper(range(20_000)))
    torn, whole = sorted(tmp_path.glob("*.totals"))
    os.truncate(torn, 5000)
    os.truncate(whole.with_suffix(".spans"), 100_000)
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "fake.totals").write_bytes(b"junk" * 999)
    with pytest.warns(ProfilingWarning) as caught:
        prof = instrument.load(tmp_path)
    said = " ".join(str(each.message) for each in caught)
    assert all(name in said for name in (torn.name, whole.stem, "notes.txt", "fake.totals"))
    assert items(prof) == {"IterableWrapper": 20_000}
    assert 0 < prof.dropped == 20_001 - len(prof.function_events)


def test_what_is_no_run_directory(tmp_path):
    with pytest.raises(ValueError, match="not a run directory"):
        instrument.load(tmp_path)
    with pytest.raises(FileNotFoundError):
        instrument.load(tmp_path / "missing")
