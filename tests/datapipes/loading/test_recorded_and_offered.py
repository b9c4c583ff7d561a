"""Our loader in a profile, in the report's advice and in the tuner."""

import random

import made_up
import pytest
from made_up_time import Slow, clock, spend  # noqa: F401
from samples import Draws, eager, flat, pid
from torch.utils import data

import instrument
from datapipes import DataLoader, IterableWrapper
from datapipes.pools import measuring, sizing
from instrument.tuning import search

pytestmark = pytest.mark.usefixtures("no_profiling_warning")


class Jitter:
    def __call__(self, number):
        return number + random.random()


class Photos(Draws):
    def __init__(self):
        self.count, self.transform = 48, Jitter()

    def __getitem__(self, index):
        return self.transform(index)


def items_by_stage(prof):
    return {each.name: each.items for each in prof.stages()}


@pytest.mark.parametrize(
    "options", [{"num_workers": 0}, {"num_workers": 2}, {}, {"persistent_workers": True}], ids=str
)
def test_each_sample_and_transform_has_its_span_and_nothing_changes(options):
    def run():
        loader = DataLoader(Photos(), 4, shuffle=True, seed=0, **options)
        return [flat(loader) for _ in range(3)]

    with eager(), instrument.profile() as prof:
        found = run()
    assert found == run()
    expected = {"DataLoader": 36, "Photos": 144, "Jitter": 144, "Collate(default_collate)": 36}
    assert items_by_stage(prof) == expected
    assert [each.kind for each in prof.diagnose().findings if each.affects != "speed"] == []
    assert prof.diagnose().steps == 36


def test_workers_that_stay_join_a_later_profile():
    loader = DataLoader(Photos(), 4, num_workers=2, persistent_workers=True)
    list(loader)
    with instrument.profile() as prof:
        list(loader)
    assert items_by_stage(prof)["Photos"] == 48


def double(number):
    return 2 * number


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("has_shares", [False, True])
def test_a_pipes_stages_make_one_loop(workers, has_shares):
    pipe = IterableWrapper(range(24)).sharding_filter().map(double)
    with instrument.profile() as prof:
        list(DataLoader(pipe.shuffle() if has_shares else pipe, 4, num_workers=workers))
    found = items_by_stage(prof)
    assert found["Mapper(double)"] == found["ShardingFilter"] == 24 and found["DataLoader"] == 6
    assert [each.name for each in prof.diagnose().loops] == ["DataLoader"]


def test_wrong_data_is_found_in_it_too():
    loader = DataLoader(Draws(64), 4, sampler=data.DistributedSampler(range(64), 1, 0))
    with instrument.profile() as prof:
        for _ in range(3):
            list(loader)
    assert "same_order" in [each.kind for each in prof.diagnose().findings]


def with_many_tensors(**fields):
    sites = made_up.loader(5, cpu=12, workers=2, receive=30, **fields)
    made_up.plus(sites[0], weighed=1, tensors=100, tensor_bytes=10_000)
    return made_up.profile(sites).diagnose()


def test_the_report_offers_it_only_in_place_of_torchs_own_class():
    offered = with_many_tensors(replaceable=True).remedies[-1]
    assert offered.action == "own_loader" and offered.low > 2 and not offered.options
    assert "own_loader" not in [each.action for each in with_many_tensors().remedies]
    computing = made_up.profile(made_up.loader(5, cpu=40, workers=2, replaceable=True)).diagnose()
    assert [each.action for each in computing.remedies] == ["loader_workers"]


@pytest.mark.usefixtures("clock")
def test_the_tuner_tries_it_and_the_loop_gets_the_same_batches(monkeypatch):
    def step(batch):
        spend(1)
        seen.extend(batch.tolist())

    monkeypatch.setattr(search.Search, "untried", lambda _: None)
    seen = []
    found = instrument.tune(data.DataLoader(Slow(10**6), 2), step, 600, progress=False)
    [ours] = [each for each in found.trials if each.loader == "datapipes"]
    assert ours.error is None and ours.speedup == pytest.approx(2, rel=0.01)
    assert found.options["num_workers"] == 0 and seen == list(range(len(seen)))


@pytest.mark.parametrize("ordered", [True, False])
def test_a_pool_loses_nothing_as_it_moves_to_processes_and_back(ordered, monkeypatch):
    def moves(chooser, *_):
        chooser.has_processes = not chooser.has_processes
        return True

    monkeypatch.setattr(sizing.KindChooser, "moves", moves)
    monkeypatch.setattr(measuring, "WINDOW_S", 0)
    monkeypatch.setattr(measuring, "SHORTEST_WINDOW_S", 0)
    pipe = IterableWrapper(range(120)).parallel_map(
        lambda n: (n, pid(n)), kind="auto", ordered=ordered
    )
    numbers, pids = zip(*pipe, strict=True)
    assert list(numbers if ordered else sorted(numbers)) == list(range(120))
    assert pid(0) in pids[pids.index(next(each for each in pids if each != pid(0))) :]
