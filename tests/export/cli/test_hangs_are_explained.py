"""where and the report, on real programs that hang."""

import json
import os
import re
import signal
import sys

import pytest
from command import PIPESPAN, started
from hanging import line_of, once_it_says, paragraph, where

import export
import instrument

THREADS = r"""
import os, sys, threading, time, instrument
from datapipes import IterableWrapper

class Refused(Exception):
    def __str__(self):
        os._exit(9)

def locked(name):
    if name == "b\x1b[2J":
        threading.Event().wait(timeout=None if "SECRET" else 1)
    return name

def download():
    try:
        time.sleep(0.02)
        raise Refused("no answer from https://me:SECRET@example.com/a.tar?sig=SECRET")
    finally:
        os.environ.get("ABSENT")

def retrying(item):
    while True:
        try:
            return download()
        except Exception:
            continue

def polling(item):
    while not os.environ.get("ABSENT"):  # the library catches a KeyError each time
        time.sleep(0.02)

def rejecting(item):
    time.sleep(0.02)

def read(pipe):
    threading.Thread(target=list, args=[pipe], name=pipe_names.pop(), daemon=True).start()

pipe_names = ["filtering", "polling", "retrying"]
instrument.enable(directory=sys.argv[1], mode="summary")
read(IterableWrapper([0]).map(retrying))
read(IterableWrapper([0]).map(polling))
read(IterableWrapper(range(10**9)).map(rejecting).filter(bool))
print("started", flush=True)
list(IterableWrapper(["a", "b\x1b[2J"]).with_key(str).map(locked).batch(2))
"""


def script(folder, source):
    (folder / "train.py").write_text(source)
    return sys.executable, folder / "train.py"


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """The run of THREADS, and what `where` said while it hung."""
    folder = tmp_path_factory.mktemp("hung")
    with started(*script(folder, THREADS), folder / "run") as program:
        assert program.stdout.readline() == "started\n"
        words = "swallows", "in locked", "in polling", "calls of Mapper(rejecting)"
        live = once_it_says(folder / "run", *words)
    return folder / "run", live


def test_a_blocked_thread_has_its_time_its_sample_and_its_line(killed):
    main = paragraph(killed[1], "MainThread")
    assert re.search(r"Blocked for [\d.]+ s in Mapper\(locked\), on sample b\\x1b\[2J\.", main)
    line = line_of(THREADS, "Event().wait")
    assert (
        f'train.py:{line} in locked: threading.Event().wait(timeout=None if "..." else 1)' in main
    )
    assert "\x1b" not in killed[1]


def test_only_a_loop_that_itself_swallows_errors_is_a_retry_loop(killed):
    said = paragraph(killed[1], "thread retrying")
    assert "retry loop in retrying swallows Refused (no answer from https://example.com/a" in said
    assert f"It comes from train.py:{line_of(THREADS, 'return download()')}." in said
    assert "retry" not in paragraph(killed[1], "thread polling")


def test_a_filter_that_rejects_everything_is_stuck_though_its_input_is_not(killed):
    assert " s in Filter(bool), on item 0" in paragraph(killed[1], "thread filtering")


def test_no_secret_is_stored_or_shown(killed):
    assert "SECRET" not in killed[1]
    assert not any(b"SECRET" in each.read_bytes() for each in killed[0].iterdir())


def test_after_a_kill_the_run_and_its_parquet_file_explain_the_hang(killed, tmp_path):
    prof = instrument.load(killed[0])
    report, path = prof.report(), export.to_parquet(prof, tmp_path / "run.parquet")
    assert re.match(r"HUNG: .* at least [\d.]+ s in Mapper\(retrying\).* swallows Refused", report)
    assert export.read_parquet(path).report() == report
    for said in (report, where(killed[0]), where(path)):
        assert f"train.py:{line_of(THREADS, 'Event().wait')} in locked" in said


def test_damaged_looks_are_passed_over(killed, tmp_path):
    (looks,) = killed[0].glob("*.looks")
    (totals,) = killed[0].glob("*.totals")
    (tmp_path / totals.name).write_bytes(totals.read_bytes())
    sound = [json.loads(line) for line in looks.read_text().split("\n")[:-1] if line]
    look = next(each for each in sound if each.get("spans"))
    wrong = [None, "text", -1, 1 << 70, [], [[]], [{}], [[1, 2, 3]]]
    lines = [
        json.dumps(look | {name: each, "tid": n}) for n, name in enumerate(look) for each in wrong
    ]
    damage = "\n".join([*lines, "[" * 9999, '{"pid"', "\0"]).encode() + b"\xff\n"
    (tmp_path / looks.name).write_bytes(damage + looks.read_bytes())
    assert "swallows Refused" in where(tmp_path)


IN_NATIVE_CODE = """
import ctypes, sys, threading, instrument
from datapipes import IterableWrapper

def decode(item):
    print("started", flush=True)
    ctypes.PyDLL(None).read(0, ctypes.create_string_buffer(1), 1)  # it keeps the GIL

instrument.enable(directory=sys.argv[1])
list(IterableWrapper([7]).with_key(str).map(decode))
"""


def test_a_native_call_that_holds_the_gil_is_found_and_may_still_return(tmp_path):
    with started(*script(tmp_path, IN_NATIVE_CODE), tmp_path / "run") as program:
        assert program.stdout.readline() == "started\n"
        said = once_it_says(tmp_path / "run", "It holds the GIL")
        assert program.communicate("x") == ("", "") and program.returncode == 0
    assert "in Mapper(decode), on sample 7." in said
    assert f"train.py:{line_of(IN_NATIVE_CODE, 'PyDLL')} in decode" in said
    assert where(tmp_path / "run").startswith("Nothing was stuck: the run has ended after 1 step")
    assert "HUNG" not in instrument.load(tmp_path / "run").report()


ENDED = """
import time
from datapipes import IterableWrapper

def fetch(item):
    print("started", flush=True)
    time.sleep(1000)

list(IterableWrapper([0]).map(fetch))
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_report_of_run_explains_a_hang_that_a_signal_has_ended(tmp_path, number):
    with started(*PIPESPAN, "run", "-o", tmp_path / "out", script(tmp_path, ENDED)[1]) as run:
        assert run.stdout.readline() == "started\n"
        said = once_it_says(tmp_path / "out", "HUNG", "Blocked", "time.sleep(1000)")
        os.kill(int(re.search(r"pid (\d+)", said)[1]), number)
        report = run.communicate()[1]
    assert run.returncode == -number
    hung = (
        r"HUNG: pid \d+: blocked for at least [\d.]+ s in Mapper\(fetch\), on item 0, at train.py:7"
    )
    assert re.search(hung, report) and "Open at the end" not in report


UNDISTURBED = """
import ctypes, os, signal, sys, warnings, psutil
from pathlib import Path

def threads():
    return psutil.Process().num_threads()

at_forks = []
os.register_at_fork(before=lambda: at_forks.append(threads()))  # the first to register runs last
import instrument
from datapipes import IterableWrapper

def handlers():
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    return blocked, [signal.getsignal(number) for number in signal.valid_signals()]

def looks():
    return sum(path.read_text().count('"stage"') for path in Path("run").glob("*.looks"))

def slow(item):
    if os.fork() == 0:
        os._exit(0)
    os.wait()
    while looks() < 3:
        assert ctypes.CDLL(None).usleep(200_000) == 0 and sys.gettrace() is None
    if item == "interrupted":
        raise KeyboardInterrupt
    return item

warnings.simplefilter("error")
before = threads(), handlers()
if sys.version_info >= (3, 12):  # it counts them again after these handlers, and warns
    os.register_at_fork(after_in_parent=lambda: at_forks.append(threads()))
with instrument.profile(directory="run") as prof:
    assert list(IterableWrapper(["slow"]).map(slow)) == ["slow"]
    assert handlers() == before[1] and "HUNG" not in prof.report()
assert (threads(), handlers()) == before and set(at_forks) == {before[0]}
assert "HUNG" not in prof.report()

for path in Path("run").glob("*.looks"):
    path.unlink()
try:
    with instrument.profile(directory="run") as prof:
        list(IterableWrapper(["interrupted"]).map(slow))
except KeyboardInterrupt:
    print(prof.report())
"""


def test_looking_changes_nothing_and_a_profile_explains_its_own_interrupt(python):
    result = python(UNDISTURBED)
    assert result.stderr == "" and result.stdout.startswith("HUNG: ")
    assert "in Mapper(slow), on item 0, until an exception came." in result.stdout
