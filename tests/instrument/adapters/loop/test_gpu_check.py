"""`check_gpu` against a model of a CUDA stream. tests/gpu has it on a real one."""

import collections
import sys
import time
import types

import pytest
from booking import least_ns, sums_of
from command import pipespan, refused

import instrument
from datapipes import IterableWrapper
from instrument.adapters.loop import gpu


class Stream:
    """It reaches its events when the loop waits for it, and was idle for `idle_ms` between two."""

    events = reached = readings = 0
    idle_ms = 0.0

    def synchronize(self):
        self.reached = self.events


class Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self, stream):
        stream.events += 1
        self.stream, self.number = stream, stream.events

    def query(self):
        return self.number <= self.stream.reached

    def elapsed_time(self, later):
        assert later.query() and later.number == self.number + 1
        self.stream.readings += 1
        return self.stream.idle_ms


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
    monkeypatch.setattr(gpu, "_unread", collections.deque())  # without another stream's events
    return stream


def trained(stream, **options):
    with instrument.profile(**options) as prof:
        for step, _ in enumerate(IterableWrapper([0.02] * 20).map(time.sleep).named("read")):
            if step % 3 == 0:
                stream.synchronize()
    return prof


def test_a_wait_that_the_gpu_hides_starves_nothing(stream):
    found = trained(stream, check_gpu=True).diagnose()
    assert found.starved is False and "gpu_ahead" in [each.kind for each in found.findings]


@pytest.mark.parametrize("idle_ms", [3, 10**9])
def test_the_gpu_is_idle_between_the_events_and_for_no_more_than_the_wait(stream, idle_ms):
    stream.idle_ms = idle_ms
    sums = sums_of(trained(stream, check_gpu=True), "read")
    assert sums.gpu_checked_ns >= stream.readings * least_ns(0.02) > 0
    assert sums.gpu_idle_ns == min(sums.gpu_checked_ns, stream.readings * idle_ms * 10**6)


def test_by_default_cuda_is_noticed_and_no_event_is_recorded(stream):
    sums = sums_of(trained(stream), "read")
    assert sums.looks_with_cuda == sums.looks > 0 and sums.gpu_checked_ns == stream.events == 0


def test_the_flag_reaches_the_program_and_a_bad_value_is_refused(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("from instrument import autostart\nprint(autostart.options().check_gpu)")
    assert pipespan("run", "--check-gpu", script, cwd=tmp_path).stdout == "True\n"
    result = pipespan("run", script, cwd=tmp_path, env={"PIPESPAN_CHECK_GPU": "yes"})
    refused(result, "PIPESPAN_CHECK_GPU")
