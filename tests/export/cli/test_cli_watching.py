"""top and where, on programs that are running, hung or dead."""

import os
import pty
import re
import sys

import made_up
import pytest
from command import PIPESPAN, pipespan, started
from hanging import paragraph

import export
import instrument

HANGS = r"""
import sys, threading, instrument
from datapipes import IterableWrapper

def stuck(item):
    if item == 3:
        waiting.wait()
        print("stuck", flush=True)
        sys.stdin.read()
    return item

def aside():
    with instrument.record_function("side\x1b[2J"):
        waiting.set()
        threading.Event().wait()

waiting = threading.Event()
instrument.enable(directory=sys.argv[1], mode=sys.argv[2])
threading.Thread(target=aside, name="helper", daemon=True).start()
list(IterableWrapper(range(9)).map(stuck).batch(2))
"""

CHANGES = """
import select, sys, time, instrument
from datapipes import IterableWrapper

instrument.enable(directory=sys.argv[1])
list(IterableWrapper([0.01] * 10).map(time.sleep).named("early"))
print("changed", flush=True)
for _ in IterableWrapper(range(10**9)).map(lambda _: time.sleep(0.01)).named("late"):
    if select.select([sys.stdin], [], [], 0)[0]:
        break
"""


@pytest.mark.parametrize("mode", ["trace", "summary"])
def test_where_shows_each_threads_stages_hung_and_then_dead(tmp_path, mode):
    with started(sys.executable, "-c", HANGS, tmp_path, mode) as program:
        assert program.stdout.readline() == "stuck\n"
        hung = pipespan("where", tmp_path).stdout
        watched = pipespan("top", "--once", "-n", 0.05, tmp_path).stdout
    main, helper = paragraph(hung, "thread MainThread"), paragraph(hung, "thread helper")
    assert f"pid {program.pid}, thread MainThread: running" in main
    assert re.search(r"Batcher .*\n +└ Mapper\(stuck\) +item 3 +for [\d.]+ m?s", main)
    assert "side\\x1b[2J" in helper and "IterableWrapper" not in hung
    assert "In Mapper(stuck) for" in watched and "NO VERDICT" in watched

    dead = pipespan("where", tmp_path).stdout
    assert "MainThread: ended" in dead and re.search(r"Mapper\(stuck\) +item 3 .* since ", dead)
    assert "at least 0 ns" not in dead
    if mode == "trace":
        path = export.to_parquet(instrument.load(tmp_path), tmp_path / "run.parquet")
        ages = re.compile(r"\([^(]* ago\) *")
        assert ages.sub("", pipespan("where", path).stdout) == ages.sub("", dead)


def test_top_shows_the_present_and_leaves_with_the_run(tmp_path):
    with started(sys.executable, "-c", CHANGES, tmp_path) as program:
        assert program.stdout.readline() == "changed\n"
        with started(*PIPESPAN, "top", "--interval", 0.1, tmp_path) as top:
            rows = (line.split() for line in top.stdout if line.startswith(("early", "late")))
            late = next(row for row in rows if row[0] == "late" and row[1] != "0")
            early = next(row for row in rows if row[0] == "early")
            program.stdin.close()
            rest = top.stdout.read()
            assert top.wait() == 0
    assert float(late[3].replace(",", "")) > 5 and early[1] == "0"  # ms an item, and items
    assert "The run has ended" in rest and "\x1b" not in rest
    assert "Nothing was stuck: the run has ended" in pipespan("where", tmp_path).stdout


def test_top_marks_the_bottleneck(tmp_path):
    path = export.to_parquet(made_up.profile(made_up.serial(5, blocked=20)), tmp_path / "a.parquet")
    shown = pipespan("top", path).stdout
    assert "STARVED: the loop waited for data 80% of the time" in shown
    assert re.search(r"^decode .* ◀ bottleneck \(blocked\)", shown, re.M)


def test_top_redraws_a_terminal(tmp_path):
    with instrument.profile(directory=tmp_path):
        screen, terminal = pty.openpty()
        with started(*PIPESPAN, "top", "-n", 0.05, tmp_path, stdout=terminal):
            os.close(terminal)
            shown = b""
            while shown.count(b"NO VERDICT") < 3:
                shown += os.read(screen, 4096)
    os.close(screen)
    assert shown.count(b"\x1b[H") >= 3
