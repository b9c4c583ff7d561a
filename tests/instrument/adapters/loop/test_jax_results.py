"""A wait during which a result of JAX becomes ready, on a clock that the test moves."""

import pytest
from workloads import eventually

from instrument.adapters.loop import devices


class Result:
    def __init__(self, clock, ready_at):
        self.clock, self.ready_at = clock, ready_at

    def is_deleted(self):
        return False

    def is_ready(self):
        self.clock[0] += 100_000
        return self.clock[0] >= self.ready_at


@pytest.mark.parametrize("busy_ms", [1, 4])
def test_the_wait_counts_from_when_the_result_is_ready(busy_ms, monkeypatch):
    clock, added = [10**12], {}
    monkeypatch.setattr(devices, "now_ns", lambda: clock[0])
    monkeypatch.setattr(devices.running, "add", lambda _, **amounts: added.update(amounts))
    devices.forget()
    devices.note_result(result := Result(clock, clock[0] + busy_ms * 10**6))
    end = devices._ask_jax(None)
    eventually(lambda: devices._busy_ns)
    clock[0] = result.ready_at + 20 * 10**6
    end()
    devices.forget()
    assert added["gpu_idle_ns"] == pytest.approx(20 * 10**6, rel=0.02)
