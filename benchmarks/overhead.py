"""What a stage and a user span cost, beside the peers. G is the cost of a plain generator stage."""

from __future__ import annotations

import contextlib
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torchdata.nodes
import viztracer
from harness import Results, Trial, heading, table, target, timed
from torch._C._profiler import _RecordFunctionFast
from torch.utils.data.datapipes.iter import IterableWrapper as TorchWrapper

import instrument
from datapipes import IterableWrapper, IterDataPipe

STAGES = 5
Recorder = Callable[[], AbstractContextManager[Any]]


def identity(item: Any) -> Any:
    return item


def generator_stage(source: Iterable[Any]) -> Iterator[Any]:
    for item in source:
        yield identity(item)


class GeneratorPipe(IterDataPipe[Any]):
    def __init__(self, source: Iterable[Any]) -> None:
        self.source = source

    def __iter__(self) -> Iterator[Any]:
        for item in self.source:
            yield identity(item)


def chain(
    source: Callable[[range], Any],
    stage: Callable[[Any], Any],
    items: int,
    recorder: Recorder = nullcontext,
) -> Trial:
    """The whole chain's cost, its source included, over its five stages."""

    def trial() -> float:
        pipe = source(range(items))
        for _ in range(STAGES):
            pipe = stage(pipe)
        with recorder():
            return timed(lambda: deque(pipe, maxlen=0), items * STAGES)

    return trial


def blocks(span: Callable[[str], Any], count: int, recorder: Recorder = nullcontext) -> Trial:
    def work() -> None:
        for _ in range(count):
            with span("a"):
                pass

    def trial() -> float:
        with recorder():
            return timed(work, count)

    return trial


def mapped(pipe: Any) -> Any:
    return pipe.map(identity)


def node(source: Any) -> Any:
    return torchdata.nodes.Mapper(source, identity)


def summary() -> instrument.Profile:
    return instrument.profile(mode="summary")


def torch_profile() -> Any:
    return torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])


@contextlib.contextmanager
def viztraced() -> Iterator[None]:
    tracer = viztracer.VizTracer(verbose=0, register_global=False)
    tracer.start()
    yield
    tracer.stop()
    tracer.clear()


def stages() -> None:
    many = 200_000
    results = Results(
        {
            "plain generators": chain(iter, generator_stage, many),
            "map, off": chain(IterableWrapper, mapped, many),
            "generator pipe, off": chain(IterableWrapper, GeneratorPipe, many),
            "map, summary": chain(IterableWrapper, mapped, many, summary),
            "map, trace": chain(IterableWrapper, mapped, many, instrument.profile),
            "generator pipe, trace": chain(
                IterableWrapper, GeneratorPipe, many, instrument.profile
            ),
            "torchdata.nodes, no profiler": chain(torchdata.nodes.IterableWrapper, node, 20_000),
            "generators under viztracer": chain(iter, generator_stage, 20_000, viztraced),
            "torch datapipes, off": chain(TorchWrapper, mapped, 5_000),
            "torch datapipes, profiled": chain(TorchWrapper, mapped, 1_000, torch_profile),
        },
        rounds=21,
    )
    heading("Five identity maps, for each stage and item")
    g = {name: results.ratio(name, "plain generators") for name in results.costs}
    table(["", "ns", "G"], [(n, f"{results.median(n):,.0f}", f"{g[n]:,.2f}") for n in g])
    target("map, off, in G", g["map, off"], at_most=1.0)
    target("generator pipe, off, in G", g["generator pipe, off"], at_most=1.3)
    target("map, summary, in G", g["map, summary"], at_most=1.8)
    target("map, summary, in G, stretch goal", g["map, summary"], at_most=1.5)
    target("map, trace, in G", g["map, trace"], at_most=2.5)
    target("map, trace, in G, stretch goal", g["map, trace"], at_most=2.0)
    cheaper = results.ratio("torch datapipes, profiled", "map, trace")
    target("times cheaper than torch profiled", cheaper, at_least=100)


def user_spans() -> None:
    ours, fast, count = instrument.record_function, _RecordFunctionFast, 100_000
    results = Results(
        {
            "record_function, off": blocks(ours, count),
            "record_function, trace": blocks(ours, count, instrument.profile),
            "_RecordFunctionFast, off": blocks(fast, count),
            "_RecordFunctionFast, profiled": blocks(fast, 20_000, torch_profile),
            "torch record_function, off": blocks(torch.profiler.record_function, 5_000),
        },
        rounds=21,
    )
    heading('with record_function("a"): pass')
    table(["", "ns"], [(name, f"{results.median(name):,.0f}") for name in results.costs])
    idle = results.ratio("_RecordFunctionFast, off", "record_function, off")
    recording = results.ratio("_RecordFunctionFast, profiled", "record_function, trace")
    target("times faster than _RecordFunctionFast, off", idle, at_least=2)
    target("times faster than _RecordFunctionFast, recording", recording, at_least=4)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    stages()
    user_spans()
