"""Asking the device, against a model of CUDA's streams. tests/gpu has it on a real one."""

import queue
import sys
import threading
import time
import types

import pytest
from booking import least_ns, sums_of, until_main_waits
from command import pipespan, refused
from workloads import nap

import instrument
from datapipes import IterableWrapper
from instrument.adapters.loop import devices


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
        assert later.query() and later.number > self.number
        self.stream.readings += 1
        return self.stream.idle_ms


@pytest.fixture
def cuda(monkeypatch):
    """The model is on the second of two devices."""
    streams = [Stream(), Stream()]
    cuda = types.SimpleNamespace(
        is_initialized=lambda: True,
        is_current_stream_capturing=lambda: False,
        device_count=lambda: 2,
        memory_allocated=[0, 1 << 20].__getitem__,
        current_stream=streams.__getitem__,
        Event=Event,
    )
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    monkeypatch.setattr(devices, "REST_NS", 0)
    return cuda


def read(seconds=0.01):
    return IterableWrapper([seconds] * 12).map(time.sleep).named("read")


def trained(cuda, make=read, **options):
    with instrument.profile(**options) as prof:
        for step, _ in enumerate(make()):
            if step % 3 == 0:
                cuda.current_stream(1).synchronize()
    return prof


def test_a_wait_that_the_device_hides_starves_nothing(cuda):
    found = trained(cuda).diagnose()
    assert found.starved is False and "gpu_ahead" in [each.kind for each in found.findings]
    assert cuda.current_stream(0).events == 0


@pytest.mark.parametrize("idle_ms", [3, 10**9])
def test_the_device_is_idle_between_the_events_and_for_no_more_than_the_wait(cuda, idle_ms):
    cuda.current_stream(1).idle_ms = idle_ms
    prof = trained(cuda)
    later, first = sums_of(prof, "read"), sums_of(prof, "read", "opening")
    readings = cuda.current_stream(1).readings - 1
    assert later.gpu_checked_ns >= readings * least_ns(0.01) > 0
    assert later.gpu_idle_ns == min(later.gpu_checked_ns, readings * idle_ms * 10**6)
    assert first.gpu_idle_ns == min(first.gpu_checked_ns, idle_ms * 10**6) > 0


def test_the_code_around_a_loader_has_checks_of_its_own(cuda):
    prof = trained(cuda, lambda: (nap(item, 0.01) for item in read(0)))
    assert sums_of(prof, "read", "around").gpu_checked_ns >= least_ns(0.01)


def test_behind_a_thread_the_main_threads_waits_are_checked(cuda):
    def ahead():
        def fill():
            for _ in read(0):
                until_main_waits()
                items.put(nap(1, 0.01))
            items.put(None)

        items = queue.Queue()
        threading.Thread(target=fill).start()
        return iter(items.get, None)

    assert sums_of(trained(cuda, ahead), "read").gpu_checked_ns >= 6 * least_ns(0.01)


@pytest.mark.parametrize("why", ["switched off", "capturing", "no timed events"])
def test_a_device_that_is_not_asked_is_noted(cuda, why):
    cuda.is_current_stream_capturing = lambda: why == "capturing"
    if why == "no timed events":
        del cuda.Event
    prof = trained(cuda, check_gpu=why != "switched off")
    assert cuda.current_stream(1).events == 0 and prof.diagnose().judged.device_is_unasked


@pytest.mark.parametrize("why", ["not initialised", "holds nothing", "the model is on the CPU"])
def test_a_device_that_the_loop_does_not_use_is_left_alone(cuda, why):
    cuda.is_initialized = lambda: why != "not initialised"
    if why == "holds nothing":
        cuda.memory_allocated = lambda index: 0

    def make():
        if why == "the model is on the CPU":
            devices.note_model_on(types.SimpleNamespace(type="cpu"))
        return read(0)

    sums = sums_of(trained(cuda, make), "read")
    assert cuda.current_stream(1).events == sums.looks_with_cuda == 0


def test_the_flag_reaches_the_program_and_a_bad_value_is_refused(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("from instrument import autostart\nprint(autostart.options().check_gpu)")
    assert pipespan("run", "--check-gpu", script, cwd=tmp_path).stdout == "True\n"
    assert pipespan("run", "--no-check-gpu", script, cwd=tmp_path).stdout == "False\n"
    result = pipespan("run", script, cwd=tmp_path, env={"PIPESPAN_CHECK_GPU": "yes"})
    refused(result, "PIPESPAN_CHECK_GPU")
