import threading

import pytest
import torch
from workloads import counts, event

import instrument


@pytest.mark.parametrize("fails", [False, True])
def test_a_span_ends_on_a_torch_future(fails):
    future = torch.futures.Future()
    settle = (lambda: future.set_exception(KeyError())) if fails else lambda: future.set_result(1)
    with instrument.profile() as prof:
        with instrument.record_function("call") as span:
            span.end_on(future)
        timer = threading.Timer(0.05, settle)
        timer.start(), timer.join()
    assert event(prof, "call").cpu_time >= 50_000
    assert event(prof, "call").outcome == ("error" if fails else "ok")


def test_a_tensor_subclass_does_not_notice_its_shape_being_recorded():
    class Watchful(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            raise AssertionError("it noticed")

    tensor = torch.zeros(2, 3).as_subclass(Watchful)
    with instrument.profile(record_shapes=True) as prof:
        instrument.begin("a", tensor).end()
    assert event(prof, "a").input_shapes == [[2, 3]]


def test_torchs_schedule_serves_too():
    with instrument.profile(schedule=torch.profiler.schedule(wait=1, warmup=1, active=1)) as prof:
        for step in range(4):
            instrument.begin(str(step)).end()
            prof.step()
    assert counts(prof) == {"2": 1}
