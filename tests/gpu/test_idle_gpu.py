"""On a real device, each kind of wait counts only while the model's device is idle."""

import queue
import threading
import time

import pytest
import torch

import instrument
from datapipes import IterableWrapper, IterDataPipe

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.usefixtures("no_profiling_warning"),
]
LONG, SHORT = 4 * 10**8, 1  # cycles; the long step takes at least 0.15 s
STEPS = 16


def load(_=None):
    time.sleep(0.04)
    return torch.ones(4, 8)


def a_stage(device):
    return IterableWrapper(range(STEPS)).map(load)


def a_stage_that_blocks(device):
    return a_stage(device).map(lambda x: x.to(device))


def a_wrapper(device):
    return (load().to(device) for _ in IterableWrapper(range(STEPS)))


def a_generator(device):
    for _ in range(STEPS):
        yield load()


def a_thread(device):
    def fill():
        for item in a_stage(device):
            items.put(item)
        items.put(None)

    items = queue.Queue(1)
    threading.Thread(target=fill).start()
    while (item := items.get()) is not None:
        yield item


class SlowToStart(IterDataPipe):
    def __iter__(self):
        yield from [load()] * 3


def first_batches(device):
    pipe = SlowToStart()
    for _ in range(STEPS // 2):
        yield from pipe


def trained(batches, cycles, device="cuda:0"):
    model = torch.nn.Linear(8, 1).to(device)
    model(torch.ones(4, 8, device=device)).sum().backward()
    with instrument.profile() as prof:
        for x in batches(device):
            model(x.to(device)).sum().backward()  # the copy waits for the step before
            with torch.cuda.device(device):
                torch.cuda._sleep(cycles)
    torch.cuda.synchronize(device)
    return prof.diagnose()


@pytest.mark.parametrize(("cycles", "starved"), [(LONG, False), (SHORT, True)])
@pytest.mark.parametrize(
    "batches", [a_stage, a_stage_that_blocks, a_wrapper, a_generator, a_thread, first_batches]
)
def test_a_wait_counts_only_while_the_gpu_is_idle(batches, cycles, starved):
    found = trained(batches, cycles)
    assert found.starved is starved and not found.judged.device_is_unasked


def test_only_the_models_device_is_asked(python):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    python("""
        import time, torch, instrument
        from datapipes import IterableWrapper
        model = torch.nn.Linear(8, 1, device="cuda:1")
        with instrument.profile() as prof, torch.no_grad():
            for _ in IterableWrapper([0.03] * 12).map(time.sleep):
                model(torch.ones(4, 8, device="cuda:1"))
        assert not prof.diagnose().judged.device_is_unasked
        assert not torch._C._cuda_hasPrimaryContext(0)
    """)


def test_a_graph_can_be_captured_around_a_loop():
    total, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with instrument.profile(), torch.cuda.graph(graph):
        for _ in IterableWrapper([0.03] * 4).map(time.sleep):
            total += 1
    graph.replay()
    assert total.item() == 4
