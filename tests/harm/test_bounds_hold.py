"""Room on disk, folders, file systems without locks, and the program's own module names."""

import errno
import fcntl
import multiprocessing
import os
import stat
import sys
from pathlib import Path

import pytest
from command import PIPESPAN
from workloads import identity, items

import instrument
from datapipes import IterableWrapper

MIB = 1 << 20
RUN = (*PIPESPAN, "run")


def room(folder):
    return sum(each.stat().st_size for each in Path(folder).rglob("*") if each.is_file())


def windows(count, **options):
    with instrument.profile(
        schedule=instrument.schedule(wait=0, warmup=0, active=1), **options
    ) as prof:
        for _ in range(count):
            list(IterableWrapper(range(5000)).map(identity))
            prof.step()
    return prof


def test_old_windows_make_room(tmp_path):
    windows(60, directory=tmp_path, max_bytes=MIB)
    assert MIB / 2 < room(tmp_path) <= MIB
    assert 0 < items(instrument.load(tmp_path))["IterableWrapper"] < 60 * 5000


@pytest.mark.parametrize("mode", ["trace", "summary"])
def test_an_outer_profile_keeps_the_totals_of_all_windows_within_its_bound(tmp_path, mode):
    with instrument.profile(directory=tmp_path, max_bytes=MIB, mode=mode) as outer:
        windows(60)
    assert room(tmp_path) <= 1.1 * MIB
    for prof in (outer, instrument.load(tmp_path)):
        assert items(prof) == {"IterableWrapper": 300_000, "Mapper(identity)": 300_000}
        assert len(prof.events()) + prof.dropped == 60 * 2 * 5001 * (mode == "trace")
        assert prof.diagnose().steps == 300_000


CHILDREN = """
    import subprocess, sys
    WORK = "import instrument; list(instrument.iterate(range(9000), 'rows'))"
    IDLE = "import sys, json; print('instrument' in sys.modules)"
    for source in [WORK] * 12 + [IDLE]:
        subprocess.run([sys.executable, "-c", source], check=True)
"""


def test_children_take_turns_at_the_files_and_an_idle_one_loads_nothing(python, tmp_path):
    result = python(CHILDREN, launcher=(*RUN, "--max-bytes", str(MIB), "-o", "runs"))
    (run,) = (each for each in (tmp_path / "runs").iterdir() if each.is_dir())
    assert result.stdout == "False\n" and len(list(run.glob("*.totals"))) == 2
    assert items(instrument.load(run)) == {"rows": 12 * 9000} and room(run) < 1.2 * MIB


def test_the_folder_is_shared_and_each_run_is_private(python, tmp_path):
    before = os.umask(0o002)
    try:
        python("import instrument; list(instrument.iterate([1]))", launcher=(*RUN, "-o", "runs"))
    finally:
        os.umask(before)
    made = [tmp_path / "runs", *sorted((tmp_path / "runs").iterdir())]
    assert [stat.S_IMODE(each.stat().st_mode) for each in made] == [0o775, 0o700, 0o600]


@pytest.fixture
def no_flock(monkeypatch, no_profiling_warning):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)


def test_without_flock_processes_still_take_turns_at_the_files(no_flock, tmp_path):
    with instrument.profile(directory=tmp_path):
        for _ in range(4):
            work = multiprocessing.get_context("fork").Process
            children = [work(target=list, args=[IterableWrapper(range(500))]) for _ in range(2)]
            for act in ("start", "join"):
                for child in children:
                    getattr(child, act)()
    assert sum(items(instrument.load(tmp_path)).values()) == 4000
    assert len(list(tmp_path.glob("*.totals"))) <= 3


def test_without_flock_a_cache_is_filled_once(no_flock, tmp_path):
    made, cache = [], tmp_path / "cache"
    pipe = IterableWrapper(["a", "b"]).on_disk_cache(lambda name: str(cache / name))
    pipe = pipe.map(lambda name: made.append(name) or (name, b"data"))
    pipe = pipe.end_caching(same_filepath_fn=True)
    assert list(pipe) == list(pipe) == [str(cache / "a"), str(cache / "b")] and made == ["a", "b"]
    assert not list(cache.glob(".*.lock")) + list(cache.glob(".*.owner"))


def test_without_flock_a_lock_of_another_host_is_named(no_flock, tmp_path):
    (tmp_path / ".a.owner").write_text("1 another-host")
    missing = IterableWrapper([str(tmp_path / "a")]).on_disk_cache()
    with pytest.raises(TimeoutError, match=r"\.a\.owner has died, delete"):
        list(missing.map(lambda path: (path, b"data")).end_caching(timeout=0))


@pytest.mark.parametrize("name", ["instrument", "_native", "export", "datapipes"])
@pytest.mark.parametrize("file", ["{}.py", "{}/__init__.py"])
@pytest.mark.parametrize("folder", [".", "lib"])
def test_a_programs_own_module_stays_its_own(python, tmp_path, name, file, folder):
    path = tmp_path / folder / file.format(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("print('theirs')")
    result = python(f"import {name}", launcher=RUN, env={"PYTHONPATH": str(tmp_path / folder)})
    assert result.stdout == "theirs\n" and "Traceback" not in result.stderr
    assert (file.format(name) in result.stderr) == (name in ("instrument", "_native"))


def test_a_module_that_ours_hides_is_named(python, tmp_path):
    for path in ("lib/instrument.py", "export/tools.py"):
        (tmp_path / path).parent.mkdir()
        (tmp_path / path).write_text("cello = 1")
    source = "import sys; sys.path.insert(0, 'lib'); from instrument import cello"
    stderr = python(source, launcher=RUN, check=False).stderr
    assert "lib/instrument.py was hidden" in stderr and "the folder export has no" in stderr
    assert python(source, launcher=[sys.executable]).stderr == ""


def test_a_damaged_journal_of_an_inner_profile_raises_nothing(tmp_path):
    with instrument.profile(directory=tmp_path, max_bytes=MIB // 2):
        for number in range(20):
            with instrument.profile():
                list(IterableWrapper(range(12345)).map(identity).header(99999))
            for path in tmp_path.glob("*.totals") if number == 0 else ():
                count, most = (n.to_bytes(8, sys.byteorder) for n in (12345, 2**63 - 1))
                if count in (data := path.read_bytes()):
                    path.write_bytes(data.replace(count, most))
                    damaged = path
    assert damaged.exists() and len(list(tmp_path.glob("*.totals"))) < 15


def test_a_stage_may_outlive_our_modules(python):
    source = """
        import os, instrument
        from datapipes import IterableWrapper
        with instrument.profile():
            os.kept = IterableWrapper(range(3)).map(abs)
            list(os.kept)
    """
    assert python(source).stderr == ""
