import copy
import functools
import operator
import pickle
import random
import threading
import types

import cloudpickle
import numpy as np
import pytest
import torch
from loading import (
    STRAGGLER,
    Add,
    Blur,
    Compose,
    Numbers,
    Stream,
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
from torch.utils.data import (
    BatchSampler,
    ChainDataset,
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    random_split,
)

import instrument

pytestmark = pytest.mark.usefixtures("no_profiling_warning")


def load(dataset, **options):
    return profiled(DataLoader(dataset, collate_fn=list, **{"batch_size": 2, **options}))


def per_sample(prof):
    return {k: v for k, v in counts(prof).items() if not k.startswith(("DataLoader", "Collate"))}


@pytest.mark.parametrize("workers", [0, 2])
def test_a_split_gives_the_index_in_the_whole_dataset(workers):
    part = Subset(Subset(Numbers(40, stall), range(10, 40)), range(1, 21))
    prof, _ = load(part, num_workers=workers)
    assert sorted(map(int, keys(prof, "Numbers"))) == list(range(11, 31))
    assert_stalled(prof, "stall", str(STRAGGLER))


@pytest.mark.parametrize("indices", [np.array([3, 1]), torch.tensor([3, 1])])
def test_indices_from_an_array_are_keys(indices):
    assert keys(load(Subset(Numbers(4), indices))[0], "Numbers") == ["3", "1"]
    assert keys(load(Subset(Table(4), indices))[0], "Table.__getitems__") == ["3,1"]


def test_two_loaders_over_one_dataset_have_rows_of_their_own():
    train, test = random_split(Numbers(10, Compose([quick])), [6, 4])
    loaders = DataLoader(train), DataLoader(test)
    with instrument.profile() as prof:
        for loader in loaders * 2:
            list(loader)
    rows = counts(prof)
    assert [rows[name] for name in ("Numbers", "quick", "Numbers#2", "quick#2")] == [12, 12, 8, 8]


def test_concatenated_datasets_are_told_apart():
    prof, _ = load(ConcatDataset([Numbers(2), Numbers(4)]), num_workers=2)
    assert per_sample(prof) == {"Numbers": 2, "Numbers#2": 4}
    assert sorted(keys(prof, "Numbers#2")) == list("0123")


def test_many_concatenated_datasets_share_a_row():
    prof, _ = load(ConcatDataset([Numbers(2, Compose([Add(n)])) for n in range(500)]))
    assert per_sample(prof) == {"Numbers": 1000, "Compose": 1000, "Add": 1000}


class Table(Numbers):
    def __getitems__(self, indices):
        return [stall(index) for index in indices]


class Rows(Numbers):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def test_a_batched_lookup_has_its_indices_as_key():
    prof, _ = load(Subset(Table(20), range(20)))
    assert per_sample(prof) == {"Table.__getitems__": 10}
    assert_stalled(prof, "Table.__getitems__", "12,13")
    prof, _ = load(Rows(4))
    assert per_sample(prof) == {"Rows.__getitems__": 2, "Rows": 4}
    assert keys(prof, "Rows") == list("0123")
    prof, _ = load(Numbers(4), batch_size=None, sampler=BatchSampler(range(4), 2, False))
    assert keys(prof, "Numbers") == ["0,1", "2,3"]


class Doubled(Numbers):
    def __getitem__(self, index):
        return 2 * super().__getitem__(index)


class Reversed(Dataset):
    def __init__(self, base):
        self.base = base

    def __len__(self):
        return len(self.base)

    def __getitem__(self, index):
        return self.base[len(self.base) - 1 - index]


def test_a_wrapped_dataset_is_a_stage_and_a_base_class_is_not():
    prof, batches = load(Reversed(ConcatDataset([Doubled(2), Numbers(2)])))
    assert batches == [[1, 0], [2, 0]]
    assert per_sample(prof) == {"Reversed": 4, "Doubled": 2, "Numbers": 2}
    assert inputs(prof)["Reversed"] == ["Doubled", "Numbers"]


class Countdown(IterableDataset):
    def __iter__(self):
        self.left = 3
        return self

    def __next__(self):
        self.left -= 1
        if self.left < 0:
            raise StopIteration
        return self.left


def test_chained_iterable_datasets_are_stages():
    prof, batches = load(ChainDataset([Stream(1), Countdown()]))
    assert batches == [[0, 2], [1, 0]]
    assert per_sample(prof) == {"ChainDataset": 4, "Stream": 1, "quick": 1, "Countdown": 3}
    assert per_sample(load(Countdown())[0]) == {"Countdown": 3}


@pytest.mark.parametrize("dataset", [[1, 2], range(1, 3), torch.tensor([1, 2])])
def test_a_built_in_sequence_is_loaded_without_a_stage(dataset):
    prof, batches = profiled(DataLoader(dataset, batch_size=2))
    assert (batches, per_sample(prof)) == ([[1, 2]], {})


@pytest.mark.parametrize("container", [list, tuple])
def test_every_kind_of_callable_is_a_stage_with_the_samples_key(container):
    def increment(amount, sample):
        return amount + sample

    members = [quick, lambda x: x + 1, Add(1), torch.nn.Identity(), abs]
    members += [functools.partial(increment, 1), Compose([Add(1).__call__, operator.neg])]
    prof, batches = load(Numbers(2, Compose(container(members))))
    assert batches == [[-4, -5]]
    here = f"<lambda> test_datasets_and_transforms.py:{members[1].__code__.co_firstlineno}"
    names = ["quick", here, "Add", "Identity", "abs", "increment", "Compose#2"]
    assert inputs(prof)["Compose"] == names
    assert inputs(prof)["Compose#2"] == ["__call__", "neg"]
    assert all(keys(prof, name) == ["0", "1"] for name in per_sample(prof))


class RandomApply(torch.nn.Module):
    def __init__(self, transforms):
        super().__init__()
        self.transforms = torch.nn.ModuleList(transforms)

    def forward(self, sample):
        return functools.reduce(lambda x, transform: transform(x), self.transforms, sample)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_members_of_a_sequential_are_stages(workers):
    modules = torch.nn.Sequential(torch.nn.Identity(), RandomApply([Blur()]))
    hooked = []
    modules[0].register_forward_hook(lambda *_: hooked.append(1))
    prof, _ = load(Numbers(24, modules), num_workers=workers)
    assert inputs(prof)["Sequential"] == ["Identity", "RandomApply"]
    assert_booked(prof, "Blur", Blur.forward)
    assert len(hooked) == (0 if workers else 24)


class Negate(torch.nn.Module):
    def forward(self, sample: int) -> int:
        return -sample


class Called(torch.nn.Module):
    def __call__(self, sample):
        return sample + 1


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_scripted_modules_and_those_with_their_own_call_are_stages():
    prof, batches = load(Numbers(2, Compose([Called(), torch.jit.script(Negate())])))
    assert batches == [[-1, -2]]
    assert inputs(prof)["Compose"] == ["Called", "RecursiveScriptModule"]


AUGMENT = Compose([Add(1)])


class Scattered(Numbers):
    def __init__(self):
        super().__init__(2)
        self.transforms = [quick]
        self.settings = types.SimpleNamespace(by_split={"train": Compose([abs])})

    def __getitem__(self, index):
        return AUGMENT(self.settings.by_split["train"](self.transforms[0](index)))


def test_transforms_are_found_in_attributes_containers_and_globals():
    prof, _ = load(Scattered())
    assert set(per_sample(prof)) == {"Scattered", "quick", "Compose", "abs", "Compose#2", "Add"}


def test_transforms_that_change_between_epochs_are_followed():
    dataset = Numbers(2, Compose([quick]))
    loader = DataLoader(dataset)
    with instrument.profile() as prof:
        list(loader)
        dataset.transform.transforms.append(Add(1))
        assert [int(n) for n in loader] == [1, 2]
    assert per_sample(prof) == {"Numbers": 4, "Compose": 4, "quick": 4, "Add": 2}


class Inspecting(Compose):
    def __call__(self, sample):
        function, add, module = self.transforms
        return [
            super().__call__(sample),
            isinstance(function, types.FunctionType) and function == quick,
            (function.__name__, repr(function), {quick: 1}[function]),
            (type(add), type(module), list(module.state_dict())),
            pickle.dumps(pickle.loads(pickle.dumps(self.transforms[:2]))),
            sorted(vars(copy.deepcopy(module))),
            copy.deepcopy(function) is quick,
        ]


def test_a_transform_that_inspects_its_members_sees_no_difference():
    dataset = Numbers(1, Inspecting([quick, Add(1), torch.nn.Identity()]))
    prof, batches = load(dataset)
    assert batches == [[dataset[0]]]
    assert set(per_sample(prof).values()) == {1} and len(per_sample(prof)) == 5


class RandomOrder(Compose):
    def __call__(self, sample):
        random.shuffle(self.transforms)
        return super().__call__(sample + random.random() + torch.rand(()).item())


@pytest.mark.parametrize("workers", [0, 2])
def test_random_streams_and_a_list_shuffled_in_place_are_the_same(workers):
    def run():
        random.seed(0)
        torch.manual_seed(0)
        members = [operator.neg, abs, quick]
        loader = DataLoader(Numbers(8, RandomOrder(members)), 2, True, num_workers=workers)
        return [b.tolist() for b in loader], list(map(id, members)), random.random(), torch.rand(())

    plain = run()
    with instrument.profile() as prof:
        assert run() == plain
    assert counts(prof)["neg"] == 8


def test_nothing_stays_in_objects_or_classes_between_batches():
    module = torch.nn.Identity()
    compose = Compose([quick, Add(1), module, Compose((quick,))])
    dataset = Numbers(4, compose)

    def objects():
        return pickle.dumps(dataset), list(map(type, compose.transforms)), dict(vars(module))

    def classes():
        return [dict(vars(cls)) for cls in (Numbers, Compose, Add, torch.nn.Module, Dataset)]

    before = objects(), classes()
    with instrument.profile():
        for _ in DataLoader(dataset):
            assert (objects(), classes()) == before
    assert (objects(), classes()) == before


def test_a_class_pickled_by_value_takes_nothing_of_ours():
    class Local(Numbers):
        def __getitem__(self, index):
            return -index

    with instrument.profile() as prof:
        list(DataLoader(Local(2)))
        pickled = cloudpickle.dumps(Local(2))
    assert counts(prof)["Local"] == 2
    assert b"adapters.patches" not in pickled and b"adapters.interception" not in pickled
    assert pickle.loads(pickled)[1] == -1


def test_calls_outside_a_fetch_are_not_stages():
    dataset = Numbers(2, Compose([Add(1)]))
    with instrument.profile() as prof:
        for _ in DataLoader(dataset):
            assert dataset[0] == 1
    assert per_sample(prof) == {"Numbers": 2, "Compose": 2, "Add": 2}


def test_loaders_on_several_threads_may_share_transforms():
    members = [quick, Add(1), torch.nn.Identity()]
    dataset, sums = Numbers(300, Compose(members)), []
    threads = [
        threading.Thread(target=lambda: sums.append(int(sum(DataLoader(dataset))))) for _ in "abc"
    ]
    with instrument.profile():
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert sums == [sum(range(301))] * 3
    assert members[0] is quick and "_compiled_call_impl" not in vars(members[2])


class Wary:
    touched = 0

    def __getattribute__(self, name):
        Wary.touched += 1
        raise RuntimeError(name)


def test_the_search_runs_no_code_of_the_users_and_survives_cycles():
    dataset = Numbers(2, Compose([quick]))
    dataset.wary, dataset.many, dataset.itself = Wary(), [Wary()] * 3, dataset
    dataset.transform.owner = dataset.transform
    assert per_sample(load(dataset)[0]) == {"Numbers": 2, "Compose": 2, "quick": 2}
    assert Wary.touched == 0


class Sealed(type):
    def __setattr__(cls, name, value):
        raise TypeError("sealed")


def test_a_metaclass_is_not_asked():
    class Closed(metaclass=Sealed):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return index

    prof, batches = load(Closed())
    assert batches == [[0, 1]] and counts(prof)["Closed"] == 2


def test_stop_iteration_from_a_transform_passes_through():
    dataset = Numbers(4, Compose([lambda index: next(iter(range(2 - index)))]))
    assert load(dataset)[1] == list(DataLoader(dataset, 2, collate_fn=list)) == [[0, 0]]


def test_lines_of_a_transform_are_timed():
    with instrument.profile(with_lines=True) as prof:
        list(DataLoader(Numbers(1, Compose([slow]))))
    assert "time.sleep(SLOW_S)" in prof.dump_string()


class Named(IterableDataset):
    def __init__(self):
        self.transform = quick

    def __iter__(self):
        for name in ("a.jpg", "b.jpg"):
            instrument.set_key(name)
            yield self.transform(name)


def test_an_iterable_dataset_can_name_its_samples():
    prof, _ = load(Named())
    assert keys(prof, "Named") == keys(prof, "quick") == ["a.jpg", "b.jpg"]


def test_next_keeps_its_arguments_and_an_index_may_be_huge():
    class Inner(torch.utils.data.IterableDataset):
        def __iter__(self):
            return self

        def __next__(self, count=1):
            return count

    class Outer(torch.utils.data.IterableDataset):
        def __init__(self):
            self.dataset = Inner()

        def __iter__(self):
            yield from (self.dataset.__next__(7), self.dataset.__next__(count=8))

    class Remainders:
        def __getitem__(self, index):
            return index % 7

    with instrument.profile():
        assert list(DataLoader(Outer(), None)) == [7, 8]
        assert list(DataLoader(Remainders(), None, sampler=[10**5000])) == [10**5000 % 7]


def test_interrupts_at_any_moment_leave_nothing_in_a_class(python):
    python("""
        import random, signal, instrument
        from torch.utils.data import DataLoader

        class Rows:
            def __init__(self):
                self.transforms = [abs, lambda index: index]

            def __getitem__(self, index):
                return index

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        rows, chance, plain = Rows(), random.Random(0), vars(Rows)["__getitem__"]
        with instrument.profile():
            for _ in range(300):
                batches = iter(DataLoader(rows, None, sampler=range(10**9)))
                next(batches)
                try:
                    signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-4, 4e-4))
                    sum(batch for batch, _ in zip(batches, range(1000)))
                    signal.setitimer(signal.ITIMER_REAL, 0)
                except KeyboardInterrupt:
                    pass
                assert vars(Rows)["__getitem__"] is plain and rows.transforms[0] is abs
    """)
