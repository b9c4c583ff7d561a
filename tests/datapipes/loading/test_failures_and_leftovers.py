"""Samples that fail, workers that die or hang, and what is left afterwards."""

import gc
import io
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest
import torch
from resumed import assert_resumes
from samples import Calls, Draws, eager, flat, wait_for
from torch.utils import data

import instrument
from datapipes import DataLoader, FileFormatError, IterableWrapper, IterDataPipe


def at_thirteen(action):
    return Calls(lambda index: action() if index == 13 else index, 40)


@pytest.mark.parametrize("workers", [2, "auto"])
@pytest.mark.parametrize("size", [4, 20])
@pytest.mark.parametrize(
    ("action", "how"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "signal 9"),
        (lambda: os._exit(0), "exit code 0"),
    ],
)
def test_a_death_names_its_sample(action, how, size, workers):
    with eager(), pytest.raises(RuntimeError, match=f"died with {how} at sample 13 of batch"):
        list(DataLoader(at_thirteen(action), size, num_workers=workers))
    assert not multiprocessing.active_children()


def test_a_hang_names_its_sample():
    with pytest.raises(RuntimeError, match="timed out after 3 seconds, at sample 13 of batch 3"):
        list(DataLoader(at_thirteen(lambda: time.sleep(600)), 4, timeout=3))
    assert not multiprocessing.active_children()


def test_a_streams_death_names_its_items():
    class Dies(data.IterableDataset):
        def __iter__(self):
            yield from range(9)
            os._exit(3)

    with pytest.raises(RuntimeError, match="exit code 3 at items 8 to 11 of share 0"):
        list(DataLoader(Dies(), 4, num_workers=1))


def test_an_error_has_its_sample_and_the_workers_traceback():
    with pytest.raises(ZeroDivisionError) as caught:
        list(DataLoader(at_thirteen(lambda: 1 / 0), 4, num_workers=2))
    assert "1 / 0" in str(caught.value.__cause__)
    assert sys.version_info < (3, 11) or "sample 13 of batch 3" in caught.value.__notes__[-1]


def image(index):
    return torch.full((3, 128, 128), float(index))


def held():
    with open("/proc/self/maps") as maps:
        return (
            len(os.listdir("/dev/fd")),
            maps.read().count("memfd:pipespan"),
            multiprocessing.active_children(),
        )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("steps", [2, 99])
def test_nothing_is_left_and_no_collection_is_needed(steps, persistent):
    def run():
        loader = DataLoader(Calls(image), 2, num_workers=2, persistent_workers=persistent)
        for _ in zip(range(steps), loader, strict=False):
            pass

    run()
    gc.collect()
    gc.disable()
    try:
        before = held()
        run()
        assert held() == before
    finally:
        gc.enable()


def test_kept_batches_stay_whole_while_memory_is_used_again():
    loader = DataLoader(Calls(image, 400), 1, num_workers=2)
    kept = [(at, batch[0, 1:]) for at, batch in enumerate(loader) if at % 2]
    if not (child := os.fork()):
        kept.clear()
        os._exit(0)
    os.waitpid(child, 0)
    assert all((view == at).all() for at, view in kept) and len(os.listdir("/dev/fd")) < 200


def test_dev_shm_is_not_used(monkeypatch):
    def refuse(*_, **__):
        raise AssertionError("it asked for /dev/shm")

    for name in ("_new_using_fd_cpu", "_share_fd_cpu_"):
        monkeypatch.setattr(torch.UntypedStorage, name, refuse)
    loader = DataLoader(
        Calls(image), 4, num_workers=2, collate_fn=lambda b: data.default_collate(b)
    )
    assert [batch[0, 0, 0, 0].item() for batch in loader] == list(range(0, 24, 4))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_workers_end_with_the_program(number, tmp_path):
    source = """
        import time
        from datapipes import DataLoader
        class Slow:
            def __len__(self): return 10**6
            def __getitem__(self, index): return time.sleep(0.01) or index
        for step, batch in enumerate(DataLoader(Slow(), 2, num_workers=3)):
            print(step, flush=True)
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "start_new_session": True}
    with psutil.Popen([sys.executable, "-c", textwrap.dedent(source)], **pipes) as program:
        program.stdout.readline()
        workers = program.children()
        (os.killpg if number == signal.SIGINT else os.kill)(program.pid, number)
        _, errors = program.communicate(timeout=60)
    assert len(workers) == 3 and errors.count(b"Traceback") == (number == signal.SIGINT)

    def is_gone(worker):
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(is_gone, workers)))


def unless_bad(index):
    return index // (index not in (3, 8, 9))


class InOneCall(Draws):
    def __getitems__(self, indices):
        return [unless_bad(index) for index in indices]


def skipped_in(prof):
    return [each.text for each in prof.diagnose().findings if each.kind == "skipped_errors"]


@pytest.mark.parametrize("dataset", [Calls(unless_bad), InOneCall()], ids=["singly", "in one call"])
@pytest.mark.parametrize("workers", [0, 2, "auto"])
def test_the_loader_skips_logs_and_counts(dataset, workers, caplog):
    with eager(), instrument.profile() as prof:
        found = flat(DataLoader(dataset, 2, num_workers=workers, skip_errors=3))
    assert found == [n for n in range(24) if n not in (3, 8, 9)]
    assert [r.getMessage()[:35] for r in caplog.records] == [
        f"skipped sample {n}: ZeroDivisionError" for n in (3, 8, 9)
    ]
    assert "passed over 3 samples" in skipped_in(prof)[0]
    with pytest.raises(ZeroDivisionError):
        list(DataLoader(dataset, 2, num_workers=workers, skip_errors=2))


def numbers():
    return IterableWrapper(range(24))


@pytest.mark.parametrize(
    "build",
    [
        lambda: numbers().map(unless_bad),
        lambda: (
            numbers().map(unless_bad).filter(lambda n: n >= 0).shuffle(seed=0).map(abs).prefetch()
        ),
        lambda: numbers().parallel_map(unless_bad, 2),
        lambda: numbers().map(unless_bad).parallel_map(abs, 2, "process").sharding_filter(),
    ],
)
def test_a_pipe_skips_logs_and_counts(build, caplog):
    with instrument.profile() as prof:
        assert sorted(build().skip_errors(3)) == [n for n in range(24) if n not in (3, 8, 9)]
    assert sorted(r.args[0] for r in caplog.records) == ["3", "8", "9"]
    assert "ErrorSkipper passed over 3 samples" in skipped_in(prof)[0]
    for options in ({"limit": 2}, {"errors": KeyError}):
        with pytest.raises(ZeroDivisionError):
            list(build().skip_errors(**options))


def test_a_pipe_that_skips_resumes(caplog):
    caplog.set_level(logging.ERROR, "pipespan")
    assert_resumes(lambda: numbers().map(unless_bad).skip_errors().shuffle(buffer_size=4, seed=0))


@pytest.mark.parametrize(
    ("method", "text", "whole", "key"),
    [
        ("parse_jsonl", '1\n{"cut\n3\n', [1, 3], "a:2"),
        (
            "parse_csv_as_dict",
            "x,y\n1,2\n3,4,5\n6,7\n",
            [{"x": "1", "y": "2"}, {"x": "6", "y": "7"}],
            "a:3",
        ),
        ("parse_json_files", "{", [], "a"),
    ],
)
def test_a_bad_line(method, text, whole, key, caplog):
    def build():
        return getattr(IterableWrapper([("a", io.StringIO(text))], deepcopy=False), method)()

    assert list(build().skip_errors()) == whole and caplog.records[0].args[0] == key
    with pytest.raises(FileFormatError):
        list(build())


def test_a_file_that_cannot_be_decoded_is_logged_without_its_secret(caplog):
    files = [
        (f"https://me:secret@host/{n}.json", io.BytesIO(text))
        for n, text in enumerate([b"[", b"2"])
    ]
    assert [value for _, value in IterableWrapper(files, False).routed_decode().skip_errors()] == [
        2
    ]
    assert "0.json" in caplog.text and "secret" not in caplog.text


class Own(IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return map(unless_bad, self.source)


def test_an_error_that_would_end_a_pass_is_never_passed_over():
    with pytest.raises(TypeError, match="cannot go on after an error in Own"):
        Own(numbers()).skip_errors()
    for before in (Own(numbers()), numbers().map(unless_bad).batch(2).unbatch()):
        with pytest.raises(ZeroDivisionError):
            list(before.map(abs).skip_errors())
    with pytest.raises(ValueError, match=r"\.skip_errors\(\)"):
        DataLoader(numbers(), skip_errors=1)
