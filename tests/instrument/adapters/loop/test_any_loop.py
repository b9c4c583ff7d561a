"""Loops with no loader that pipespan knows, and the code between a loader and the model."""

import contextlib
import functools
import inspect
import itertools
import pickle
import sys
import time
import types
import weakref

import cloudpickle
import more_itertools
import pytest
import torch
from booking import assert_sleeps, least_ns
from workloads import nap

import export
import instrument
from _native.adapters import generators
from datapipes import IterableWrapper
from instrument.reading.tallies import STEP, TRAINS

pytestmark = pytest.mark.usefixtures("no_profiling_warning")
LOADING_S, STEPS = 0.004, 16


class Trainer:
    def __init__(self):
        torch.manual_seed(0)
        self.model = torch.nn.Linear(8, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)

    def step(self, x):
        loss = self.model(x).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss


def draw(size=4):
    time.sleep(LOADING_S)
    return torch.randn(size, 8)


def batches(count=1000):
    for _ in range(count):
        yield draw()


@torch.no_grad()
def decorated():
    return draw()


class Buffer:
    def sample(self):
        return draw()


class Stream:
    def __init__(self, count):
        self.left = count

    def __iter__(self):
        return self

    def __next__(self):
        self.left -= 1
        if self.left < 0:
            raise StopIteration
        return draw()


def by_a_function(trainer):
    for _ in range(STEPS):
        x = draw()
        trainer.step(x)


def at_the_end_of_the_step(trainer):
    x = draw()
    for _ in range(STEPS):
        loss = trainer.model(x).sum()
        x = draw()
        loss.backward()
        trainer.optimizer.step()


def by_a_closure(trainer):
    size = 4

    def local():
        return draw(size)

    for _ in range(STEPS):
        trainer.step(local())


def by_a_decorated_function(trainer):
    for _ in range(STEPS):
        trainer.step(decorated())


def by_next(trainer):
    items = batches()
    for _ in range(STEPS):
        trainer.step(next(items))


def by_send(trainer):
    x = next(items := batches())
    for _ in range(STEPS):
        loss = trainer.step(x)
        x = items.send(loss)


def by_a_generator_for_each_epoch(trainer):
    for _ in range(2):
        for _, x in enumerate(batches(STEPS // 2)):
            trainer.step(x)


def by_an_iterator_for_each_epoch(trainer):
    for _ in range(2):
        for x in Stream(STEPS // 2):
            trainer.step(x)


def from_a_buffer(trainer):
    buffer = Buffer()
    for _ in range(STEPS):
        sample = {"x": buffer.sample()}
        trainer.step(sample["x"])


def past_exceptions(trainer):
    def hook():
        return time.no_such_hook

    def callback():
        return hook()

    for _ in range(STEPS):
        x = draw()
        with contextlib.suppress(AttributeError):
            callback()
        trainer.step(x)


def accumulating(trainer):
    for _ in range(STEPS // 4):
        for _ in range(4):
            trainer.model(draw()).sum().backward()
        trainer.optimizer.step()


def with_no_module(trainer):
    weight = trainer.model.weight
    for _ in range(STEPS):
        x = draw()
        guess = x @ weight.T
        guess.sum().backward()
        trainer.optimizer.step()


def inferring(trainer):
    with torch.no_grad():
        for _ in range(STEPS):
            trainer.model.bias += trainer.model(draw()).mean()


def recorded(loop, **options):
    """Its diagnosis, once it is known to train the same model as without pipespan."""
    loop(plain := Trainer())
    trainer = Trainer()
    with instrument.profile(**options) as prof:
        loop(trainer)
    assert all(map(torch.equal, trainer.model.parameters(), plain.model.parameters()))
    return prof


@pytest.mark.parametrize(
    ("loop", "name"),
    [
        (by_a_function, "draw"),
        (at_the_end_of_the_step, "draw"),
        (by_a_closure, "local"),
        (by_a_decorated_function, "decorated"),
        (by_next, "batches"),
        (by_send, "batches"),
        (by_a_generator_for_each_epoch, "batches"),
        (by_an_iterator_for_each_epoch, "__next__"),
        (from_a_buffer, "sample"),
        (past_exceptions, "draw"),
        (accumulating, "draw"),
        (with_no_module, "draw"),
        (inferring, "draw"),
    ],
)
def test_what_gives_a_loop_its_data_becomes_a_stage(loop, name):
    found = recorded(loop).diagnose()
    assert len(found.loops) == 1 and found.name.endswith(name) and found.enough_data
    assert STEPS - 4 <= found.steps <= STEPS and found.root.definition.source.startswith(__file__)
    assert_sleeps(found, found.name, LOADING_S)
    [(process, _)] = found.root.by_process
    trained, inferred = process.tallies.numbers(found.root.key, TRAINS)
    assert (trained > 0, inferred > 0) == (loop is not inferring, loop is inferring)


def test_a_generator_that_is_defined_anew_for_each_epoch_is_found_again():
    def make(count):
        def anew():
            yield from batches(count)

        return anew()

    def loop(trainer):
        for _ in range(3):
            for x in make(STEPS):
                trainer.step(x)

    found = recorded(loop).diagnose()
    assert (len(found.loops), found.name, found.epochs) == (1, "anew", 3)


def test_a_wrapper_that_reads_ahead_leaves_the_loader_its_loop():
    def ahead(source):
        yield from more_itertools.flatten(more_itertools.batched(source, 3))

    def loop(trainer):
        for x in ahead(loader()):
            trainer.step(x)

    assert [each.name for each in recorded(loop).diagnose().loops] == ["DataLoader"]


def test_such_a_stage_has_its_lines_and_is_in_the_metrics_and_in_a_file(tmp_path):
    prof = recorded(by_a_function, mode="summary")
    [row] = prof.stages()
    assert "time.sleep(LOADING_S)" in [line.text for line in row.lines]
    assert prof.metrics()["pipespan/stage/draw"] > 0
    assert export.read_parquet(export.to_parquet(prof, tmp_path / "f")).report() == prof.report()


def preparing_parts(found):
    return {e.name: e for e in found.root.parts if e.definition.part in ("preparing", "wrapper")}


def assert_has_its_sleep(part):
    sums = part.totals.sums
    assert sums.wrapper_ns >= sums.gaps * least_ns(LOADING_S) > 0


def prepare(x):
    time.sleep(LOADING_S)
    return x


class Jitter(torch.nn.Module):
    def forward(self, x):
        return nap(x, LOADING_S)


def loader():
    return torch.utils.data.DataLoader(torch.ones(4 * STEPS, 8), 4)


def log(value):
    time.sleep(LOADING_S)


def own_times(found):
    [(process, _)] = found.root.by_process
    return {
        (name.partition(":")[0], tally.note): tally.numbers[0]
        for name, tally in process.tallies.beginning(found.root.key, STEP)
    }


def test_work_on_the_batch_is_loading_and_other_lines_are_not():
    def loop(trainer):
        jitter = Jitter()
        for x in loader():
            log(x)
            x = prepare(x)
            y = jitter(x)
            loss = trainer.step(y)
            log(loss)

    found = recorded(loop).diagnose()
    parts = preparing_parts(found)
    assert_has_its_sleep(parts["prepare"])
    assert_has_its_sleep(parts[f"line {loop.__code__.co_firstlineno + 5}"])
    assert "log" not in parts and all(each.is_loading for each in found.judged.measured.wrappers)
    [row] = [row for row in found.to_dict()["stages"] if row["name"] == "prepare"]
    assert row["lines"][0]["text"] == "time.sleep(LOADING_S)"
    least = found.root.totals.sums.gaps * least_ns(LOADING_S)
    times = own_times(found)
    assert min(times["other", "log(x)"], times["other", "log(loss)"]) >= least > 0
    assert {kind for kind, _ in times} == {"forward", "backward", "optimizer", "other"}
    assert sum(part.share for part in found.step_parts) == pytest.approx(1)


def test_a_loop_with_no_call_for_its_data_has_steps_too():
    def loop(trainer):
        table = torch.ones(STEPS, 4, 8)
        for step in range(STEPS):
            x = time.sleep(LOADING_S) or table[step]
            trainer.step(x)

    found = recorded(loop).diagnose()
    assert found.name == "the loop of loop" and found.enough_data
    assert_has_its_sleep(preparing_parts(found)[f"line {loop.__code__.co_firstlineno + 3}"])


def test_a_librarys_wrapper_around_the_loader_is_loading():
    def loop(trainer):
        for x in more_itertools.side_effect(log, loader()):
            trainer.step(x)

    assert_has_its_sleep(preparing_parts(recorded(loop).diagnose())["side_effect"])


def test_what_a_model_has_made_is_no_data():
    def loop(trainer):
        x = torch.ones(1, 8)
        with torch.no_grad():
            for _ in range(STEPS):
                guess = trainer.model(x)
                x = prepare(guess).expand(1, 8)

    found = recorded(loop).diagnose()
    assert found.enough_data and "prepare" not in [found.name, *preparing_parts(found)]


def test_training_and_validation_with_one_function_are_two_loops():
    def loop(trainer):
        inferring(trainer)
        by_a_function(trainer)

    assert [each.steps > STEPS // 2 for each in recorded(loop).diagnose().loops] == [True, True]


def test_one_loop_that_trains_and_validates_is_two():
    def loop(trainer):
        for trains in True, False:
            with torch.set_grad_enabled(trains):
                for x in batches(STEPS):
                    trainer.step(x) if trains else trainer.model(x)

    loops = recorded(loop).diagnose().loops
    assert [each.purpose for each in loops] == ["training", "validation"]


def test_a_function_is_the_same_to_the_program_and_is_given_back():
    def failing(step, scale=2, *, more=()):
        if step == STEPS:
            raise KeyError("no more")
        return draw()

    def traits():
        return inspect.signature(failing), failing.__name__, type(items), torch.nn.Module.__call__

    items, trainer, code = batches(), Trainer(), failing.__code__
    before = traits()
    with instrument.profile() as prof:
        with pytest.raises(KeyError) as caught:
            for step in range(STEPS + 1):
                trainer.step(failing(step))
        assert traits() == before and not hasattr(caught.value, "__notes__")
        assert pickle.loads(cloudpickle.dumps(failing))(0).shape == (4, 8)
        for _ in range(STEPS):
            trainer.step(next(items))
        assert inspect.isgenerator(items)
    assert traits() == before and failing.__code__ is code and not vars(failing)
    assert type(items) is types.GeneratorType and next(items).shape == (4, 8)
    assert {row.name for row in prof.stages()} == {"failing", "batches"}


def test_a_debugger_keeps_its_trace_function():
    def trace(frame, event, argument):
        pass

    sys.settrace(trace)
    try:
        prof = recorded(by_a_function)
        assert sys.gettrace() is trace
    finally:
        sys.settrace(None)
    assert prof.stages() == []


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("trains", [False, True])
def test_a_compiled_model_is_compiled_once_and_its_loop_is_found(whole, trains):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    graphs, model = [], torch.nn.Sequential(torch.nn.Linear(8, 1))
    compiling = functools.partial(torch.compile, backend=backend, fullgraph=True)
    with instrument.profile() as prof, torch.set_grad_enabled(trains):
        compiled = compiling(model if whole else lambda x: model(x))
        for _ in range(STEPS):
            result = compiled(draw())
            if trains:
                result.sum().backward()
    assert len(graphs) == 1
    assert_sleeps(prof.diagnose(), "draw", LOADING_S)


def test_a_generator_that_is_being_freed_gets_no_weak_reference():
    """Its weak references have been cleared by then, so a new one would dangle."""

    def dropped():
        try:
            yield
        finally:
            references.append(weakref.getweakrefcount(generators.owner_of(sys._getframe())))

    def loop(trainer):
        for _ in range(STEPS):
            next(items := dropped())
            trainer.step(draw())
            del items

    references = []
    assert recorded(loop).diagnose().name == "draw"
    assert references == [0] * 2 * STEPS


def test_a_stage_that_calls_compiled_code_has_its_lines():
    doubled = torch.compile(lambda x: x * 2, backend="eager")

    def load(_):
        x = doubled(torch.ones(2))
        return torch.compiler.disable(draw)() + x[0]

    load(0)
    with instrument.profile() as prof:
        for _ in itertools.takewhile(
            lambda _: not prof.stages()[-1].lines, IterableWrapper(range(2000)).map(load)
        ):
            pass
    assert any("disable(draw)" in line.text for line in prof.stages()[-1].lines)
