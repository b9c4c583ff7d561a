"""`check_gpu` against a model of a CUDA stream. tests/gpu has it on a real one."""

import sys
import time
import types

import pytest
from command import pipespan, refused
from workloads import nap

import instrument
from datapipes import IterableWrapper


class Stream:
    busy_until = 0.0
    events = 0

    def launch(self, seconds):
        self.busy_until = max(self.busy_until, time.monotonic()) + seconds


class Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self, stream):
        stream.launch(0)
        self.reached, stream.events = stream.busy_until, stream.events + 1

    def query(self):
        return time.monotonic() >= self.reached

    def elapsed_time(self, later):
        assert later.query()
        return 1000 * (later.reached - self.reached)


@pytest.fixture
def stream(monkeypatch):
    stream = Stream()
    cuda = types.SimpleNamespace(
        is_initialized=lambda: True,
        is_current_stream_capturing=lambda: False,
        current_stream=lambda: stream,
        Event=Event,
    )
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    return stream


def verdict(stream, kernel_s, read_s=0.01, **options):
    with instrument.profile(**options) as prof:
        for item in IterableWrapper([read_s] * 20).map(time.sleep):
            nap(item, max(0, stream.busy_until - time.monotonic()))  # the last step's loss
            stream.launch(kernel_s)
    found = prof.diagnose()
    return found.starved, [each.kind for each in found.findings if "gpu" in each.kind]


def test_a_wait_that_the_gpu_hides_starves_nothing(stream):
    assert verdict(stream, 0.2, check_gpu=True, read_s=0.05) == (False, ["gpu_ahead"])


def test_a_wait_that_leaves_the_gpu_idle_counts(stream):
    assert verdict(stream, 0, check_gpu=True) == (True, [])


def test_by_default_no_event_is_recorded_and_the_report_says_what_it_does_not_know(stream):
    assert verdict(stream, 0.04) == (True, ["gpu_unchecked"]) and stream.events == 0


def test_the_flag_reaches_the_program_and_a_bad_value_is_refused(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("from instrument import autostart\nprint(autostart.options().check_gpu)")
    assert pipespan("run", "--check-gpu", script, cwd=tmp_path).stdout == "True\n"
    result = pipespan("run", script, cwd=tmp_path, env={"PIPESPAN_CHECK_GPU": "yes"})
    refused(result, "PIPESPAN_CHECK_GPU")
