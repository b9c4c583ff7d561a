"""`use_cuda=True` times kernels as CUDA's own events do, and leaves the program as it is."""

import time

import pytest
import torch

import export
import instrument
from datapipes import IterableWrapper

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.usefixtures("no_profiling_warning"),
]


@pytest.fixture
def matrix():
    """Its square takes a GPU far longer to compute than the CPU to order."""
    matrix = torch.randn(8192, 8192, device="cuda")
    square(matrix)
    torch.cuda.synchronize()
    return matrix


def square(matrix):
    return torch.matmul(matrix, matrix)


def named(prof, name):
    return [event for event in prof.events() if event.name == name]


def rows(prof, **grouping):
    return {row.key: row for row in prof.key_averages(**grouping)}


def test_device_time_agrees_with_events_around_the_same_kernels(matrix):
    first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with instrument.profile(use_cuda=True) as prof:
        square(matrix)  # keeps the GPU busy while the rest is ordered
        first.record()
        for _ in IterableWrapper([matrix] * 8, deepcopy=False).map(square):
            pass
        last.record()
    products = named(prof, "aten::matmul")[1:]
    assert [event.cpu_parent.name for event in products] == ["Mapper(square)"] * 8
    device_us = sum(event.device_time_total for event in products)
    assert device_us == pytest.approx(first.elapsed_time(last) * 1000, rel=0.05)


@pytest.mark.parametrize("grouping", [{}, {"group_by_input_shape": True}])
def test_a_kernel_is_in_the_self_time_of_one_operator(matrix, grouping):
    with instrument.profile(use_cuda=True, record_shapes=True) as prof:
        for _ in range(4):
            square(matrix)
    outer, inner = (rows(prof, **grouping)[name] for name in ("aten::matmul", "aten::mm"))
    assert outer.device_time_total >= inner.device_time_total > 0
    assert inner.self_device_time_total > 0.9 * outer.device_time_total
    assert outer.self_device_time_total < 0.1 * outer.device_time_total
    assert "Device" in prof.key_averages().table(sort_by="self_cuda_time_total")


def test_a_summary_has_total_device_time(matrix):
    with instrument.profile(use_cuda=True, mode="summary") as prof:
        square(matrix)
    assert rows(prof)["aten::mm"].device_time_total > 0 == len(prof.events())


def test_device_time_is_stored(matrix, tmp_path):
    with instrument.profile(use_cuda=True, directory=tmp_path / "run") as prof:
        square(matrix)
    (product,) = named(prof, "aten::mm")
    assert product.device_ns > 0
    stored = export.read_parquet(export.to_parquet(prof, tmp_path / "run.parquet"))
    for copy in stored, instrument.load(tmp_path / "run"):
        assert named(copy, "aten::mm")[0].device_ns == product.device_ns
        assert copy.key_averages() == prof.key_averages()


def test_a_pool_and_the_backward_pass_are_timed(matrix):
    weights = matrix.clone().requires_grad_()
    with instrument.profile(use_cuda=True) as prof:
        for product in IterableWrapper([matrix] * 4, deepcopy=False).parallel_map(square):
            (product @ weights).sum().backward()
    assert len(named(prof, "MmBackward0")) == 4
    products = named(prof, "aten::mm")
    assert len(products) == 12 and all(event.device_ns for event in products)


def test_a_stage_on_another_thread_does_not_wait_for_the_gpu(matrix):
    def launch(_):
        square(matrix)
        done = torch.cuda.Event()
        done.record()
        return done

    with instrument.profile(use_cuda=True) as prof:
        ordered = list(IterableWrapper(range(32)).map(launch).prefetch(32))
        assert not ordered[-1].query()
    assert all(event.device_ns for event in named(prof, "aten::mm"))


def test_only_a_profile_that_asks_has_device_time(matrix):
    with instrument.profile(with_torch=True) as outer:
        square(matrix)
        with instrument.profile(use_cuda=True) as inner:
            square(matrix)
    assert named(inner, "aten::mm")[0].device_ns > 0
    assert [event.device_ns for event in named(outer, "aten::mm")] == [None, None]


def test_an_operator_may_span_the_start_of_an_inner_profile(matrix):
    with instrument.profile(use_cuda=True) as outer, torch.profiler.record_function("block"):
        square(matrix)
        with instrument.profile(use_cuda=True):
            square(matrix)
    products = sum(event.device_ns for event in named(outer, "aten::mm"))
    assert named(outer, "block")[0].device_ns >= products > 0


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_start_while_the_gpu_is_timed(python, start):
    result = python(
        """
        import sys, torch, instrument
        from torch.utils.data import DataLoader
        from datapipes import IterableWrapper

        if __name__ == "__main__":
            data = torch.arange(32.0)
            loader = DataLoader(data, 4, num_workers=2, multiprocessing_context=sys.argv[1])
            with instrument.profile(use_cuda=True) as prof:
                total = torch.zeros((), device="cuda")
                for _ in range(2):
                    for batch in loader:
                        total += batch.cuda().sum()
                total += sum(IterableWrapper([-1, -2]).parallel_map(abs, workers=2, kind="process"))
            sums = [event for event in prof.events() if event.name == "aten::sum"]
            print(total.item(), sum(event.device_ns is not None for event in sums))
        """,
        start,
    )
    assert (result.stdout, result.stderr) == ("995.0 16\n", "")


def test_a_forked_child_exits_cleanly(python):
    result = python(
        """
        import os, sys, torch, instrument
        from datapipes import IterableWrapper

        with instrument.profile(use_cuda=True), torch.profiler.record_function("open"):
            list(IterableWrapper([torch.ones(2)]).map(lambda x: x.cuda().sum().item()).prefetch())
            if not (child := os.fork()):
                sys.exit()
            print(os.waitpid(child, 0)[1])
        """
    )
    assert result.stdout == "0\n", result.stderr


def test_a_cuda_graph_is_captured_and_replayed(python):
    result = python(
        """
        import torch, instrument

        x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
        with instrument.profile(use_cuda=True) as prof:
            with torch.cuda.graph(graph):
                y = x * 2
            x.fill_(3)
            graph.replay()
            total = y.sum()
        timed = {event.name: event.device_ns is not None for event in prof.events()}
        print((total + 1).item(), timed["aten::mul"], timed["aten::sum"])
        """
    )
    assert (result.stdout, result.stderr) == ("25.0 False True\n", "")


def test_a_loop_that_waits_for_its_gpu_is_starved_only_by_a_slow_stage(matrix):
    def train(seconds):
        def read(number):
            time.sleep(seconds)
            return number

        with instrument.profile() as prof:
            for _ in IterableWrapper(range(20)).map(read).prefetch(2):
                square(matrix).sum().item()
        return prof.diagnose()

    began = time.perf_counter()
    square(matrix).sum().item()
    square(matrix).sum().item()
    step = (time.perf_counter() - began) / 2
    assert not train(step / 10).starved
    assert train(step * 3).bottleneck.name == "Mapper(read)"
