import gc
import pickle
import weakref

import pytest
import torch
from loading import (
    STRAGGLER,
    assert_booked,
    assert_stalled,
    counts,
    inputs,
    keys,
    profiled,
    quick,
    slow,
    stall,
)
from torch.utils.data import DataLoader, IterDataPipe
from torch.utils.data.datapipes.iter import IterableWrapper, Mapper
from torch.utils.data.datapipes.map import SequenceWrapper

import instrument

pytestmark = pytest.mark.usefixtures("no_profiling_warning")


def test_each_pipe_is_a_stage_and_the_slow_one_is_named():
    pipe = IterableWrapper(range(24)).map(slow).map(quick).batch(2)
    prof, batches = profiled(pipe, epochs=2)
    assert batches == list(pipe)
    assert inputs(prof) == {
        "IterableWrapper": [],
        "Mapper(slow)": ["IterableWrapper"],
        "Mapper(quick)": ["Mapper(slow)"],
        "Batcher": ["Mapper(quick)"],
    }
    assert list(counts(prof).values()) == [48, 48, 48, 24]
    assert_booked(prof, "Mapper(slow)", slow)


@pytest.mark.parametrize(("workers", "start"), [(0, None), (2, "fork"), (2, "spawn")])
def test_under_a_dataloader_no_stage_is_doubled(workers, start):
    pipe = IterableWrapper(range(32)).sharding_filter().map(slow)
    loader = DataLoader(
        pipe, 4, num_workers=workers, multiprocessing_context=start, persistent_workers=workers > 0
    )
    prof, _ = profiled(loader, epochs=2)
    assert counts(prof) == {
        "DataLoader": 16,
        "IterableWrapper": 64 * max(1, workers),
        "ShardingFilter": 64,
        "Mapper(slow)": 64,
        "Collate(default_collate)": 16,
    }
    assert_booked(prof, "Mapper(slow)", slow)


@pytest.mark.parametrize("workers", [0, 2])
def test_map_style_pipes_have_the_index_as_key(workers):
    pipe = SequenceWrapper(range(20)).map(stall)
    prof, _ = profiled(DataLoader(pipe, 2, num_workers=workers))
    assert sorted(counts(prof).values()) == [10, 10, 20, 20]
    assert sorted(map(int, keys(prof, "SequenceWrapper"))) == list(range(20))
    assert_stalled(prof, "Mapper(stall)", str(STRAGGLER))


def test_branches_and_like_inputs_have_rows_of_their_own():
    left, right = IterableWrapper(range(3)).fork(2)
    prof, items = profiled(left.zip(right, IterableWrapper(range(3))))
    assert items == [(n, n, n) for n in range(3)]
    assert len(inputs(prof)["Zipper"]) == 3
    assert list(counts(prof).values()) == [3] * 5


def test_two_pipelines_of_one_shape_are_told_apart():
    pipes = [IterableWrapper(range(size)).map(quick) for size in (2, 3)]
    with instrument.profile() as prof:
        for pipe in pipes * 2:
            list(pipe)
    assert (counts(prof)["Mapper(quick)"], counts(prof)["Mapper(quick)#2"]) == (4, 6)


def test_a_class_defined_while_recording_is_timed_once_and_then_restored():
    with instrument.profile() as prof:

        class Countdown(IterDataPipe):
            def __iter__(self):
                self.numbers = iter([2, 1, 0])
                return self

            def __next__(self):
                return next(self.numbers)

        assert list(Countdown()) == [2, 1, 0]
    assert counts(prof) == {"Countdown": 3}
    assert type(vars(Countdown)["__iter__"]) is type(quick)


def test_results_errors_and_pickles_are_the_same():
    def run():
        torch.manual_seed(0)
        pipe = IterableWrapper(range(9)).shuffle().map(quick)
        with pytest.raises(ZeroDivisionError) as raised:
            list(IterableWrapper([0]).map((1).__floordiv__))
        return list(pipe), pickle.dumps(pipe), raised.value.args, vars(raised.value)

    plain = run()
    with instrument.profile():
        assert run() == plain


def test_an_iterator_born_inside_goes_on_afterwards():
    original = vars(Mapper)["__iter__"]
    with instrument.profile() as prof:
        iterator = iter(IterableWrapper(range(3)).map(quick))
        next(iterator)
    assert list(iterator) == [1, 2]
    assert counts(prof) == {"IterableWrapper": 1, "Mapper(quick)": 1}
    assert vars(Mapper)["__iter__"] is original


def test_a_stage_does_not_keep_its_pipe_alive():
    def run():
        def refers_to_its_pipe(item):
            return pipe and item

        pipe = IterableWrapper(range(3)).map(refers_to_its_pipe)
        assert counts(profiled(pipe)[0])["Mapper(refers_to_its_pipe)"] == 3
        return weakref.ref(pipe)

    alive = run()
    gc.collect()
    assert alive() is None
