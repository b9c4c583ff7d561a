"""Subclasses that keep their iterator, loaders that are built anew, and what they are called."""

import functools
import os
import time

import pytest
from loading import Add, Compose, Numbers, counts, profiled, quick
from torch.utils.data import DataLoader

import instrument

pytestmark = pytest.mark.usefixtures("no_profiling_warning")


class Endless:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class Lasting(DataLoader):
    def __init__(self, dataset, how, early, **options):
        super().__init__(dataset, batch_size=2, **options)
        object.__setattr__(self, "batch_sampler", Endless(self.batch_sampler))
        self.how, self.batches = how, None
        if early:
            self.begin()

    def begin(self):
        self.batches = super().__iter__() if self.how == "super" else self._get_iterator()

    def __iter__(self):
        if self.batches is None:
            self.begin()
        for _ in range(len(self.batch_sampler.sampler)):
            yield next(self.batches)


def lines(prof):
    return sorted(loop.root.definition.line.partition(": ")[2] for loop in prof.diagnose().loops)


@pytest.mark.parametrize(
    ("how", "early", "workers"),
    [("super", True, 0), ("super", False, 1), ("own", True, 1), ("own", False, 0)],
)
def test_a_kept_iterator_is_recorded_epoch_by_epoch(how, early, workers):
    before, between_ns = vars(Lasting)["__iter__"], 0
    with instrument.profile() as prof:
        began = time.perf_counter_ns()
        training = Lasting(Numbers(12, Compose([quick])), how, early, num_workers=workers)
        for _ in range(3):
            assert [n for batch in training for n in batch.tolist()] == list(range(12))
            between_ns -= time.perf_counter_ns()
            time.sleep(0.05)
            between_ns += time.perf_counter_ns()
        in_epochs_ns = time.perf_counter_ns() - began - between_ns
        training.batches = None
    (loop,) = prof.diagnose().loops
    assert (loop.steps, loop.epochs, len(loop.passes)) == (18, 3, 3)
    assert loop.root.definition.workers == workers and lines(prof) == ["training = Lasting"]
    assert min(counts(prof)[name] for name in ("Numbers", "Compose", "quick")) >= 36
    assert loop.judged.accounts.own_ns < in_epochs_ns
    assert vars(Lasting)["__iter__"] is before


def test_an_iterator_from_before_the_profile_has_epochs_too():
    loader = Lasting(Numbers(12), "own", True)
    prof, _ = profiled(loader, epochs=3)
    assert (prof.diagnose().steps, prof.diagnose().epochs) == (18, 3)
    assert "super" not in prof.diagnose().title and "_get_iterator" not in prof.diagnose().title


def test_a_loader_that_is_built_anew_and_kept_is_one_loop():
    kept = []
    with instrument.profile() as prof:
        for _ in range(5):
            evaluation = DataLoader(Numbers(6))
            kept.append(evaluation)
            list(evaluation)
    (loop,) = prof.diagnose().loops
    assert (loop.epochs, counts(prof)["Numbers"]) == (5, 30)


def test_loaders_from_one_line_that_serve_side_by_side_stay_apart():
    with instrument.profile() as built_together:
        loaders = [DataLoader(Numbers(size)) for size in (6, 8)]
        for loader in loaders:
            list(loader)
    with instrument.profile() as read_together:
        list(zip(*[iter(DataLoader(Numbers(6))) for _ in range(2)], strict=True))
    assert sorted(loop.steps for loop in built_together.diagnose().loops) == [6, 8]
    assert [loop.steps for loop in read_together.diagnose().loops] == [6, 6]


def make(size):
    return DataLoader(Numbers(size))


def build_loader(size):
    loader = DataLoader(Numbers(size))
    assert len(loader) == size
    return loader


TRAINER = """
def get_dataloader(make):
    return make(range(6))
def fit(make, hook):
    for each in (get_dataloader(make), hook()):
        list(each)
"""


def test_the_title_has_the_line_that_tells_loaders_apart():
    def val_dataloader():
        return DataLoader(Numbers(6))

    library, path = {}, os.path.join(os.path.dirname(os.__file__), "trainer.py")
    exec(compile(TRAINER, path, "exec"), library)
    with instrument.profile() as prof:
        first = make(6)
        second = build_loader(6)
        list(first), list(second)
        library["fit"](DataLoader, val_dataloader)
    assert lines(prof) == ["", "first = make", "second = build_loader", "val_dataloader"]
    assert "trainer.py:5" in [loop.root.definition.line for loop in prof.diagnose().loops]


class Op:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __call__(self, sample):
        return sample

    def __repr__(self):
        raise AssertionError("the user's code must not run")


def test_transforms_go_by_their_own_names():
    ops = [Op(name="rotate"), Op(lambd=quick), Op(fn=functools.partial(abs)), Add(0)]
    prof, _ = profiled(DataLoader(Numbers(4, Compose([*ops, Op(name="https://a/b?key=c")]))))
    assert {"Op(rotate)", "Op(quick)", "Op(abs)", "Add", "Op"} <= counts(prof).keys()
