"""How the loader runs never changes what it gives."""

import json
import random
from collections import Counter

import numpy
import pytest
import torch
from hypothesis import given, settings
from samples import Calls, Draws, eager, epochs, flat, pid, plain
from the_law import Rank, as_rank, trials
from torch.utils import data

from datapipes import DataLoader, FileLister, IterableWrapper, IterDataPipe

WAYS = [
    {"num_workers": 0},
    {"num_workers": 1},
    {"num_workers": 3},
    {"num_workers": 2, "prefetch_factor": 1},
    {"num_workers": "auto"},
]


def seed_all(seed):
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


def the_one_result(build, **options):
    """Two epochs, and what the loop itself drew meanwhile."""
    results = []
    for way in WAYS:
        seed_all(0)
        loader, drawn, batches = DataLoader(build(), **options, **way), [], []
        with eager():
            for _ in range(2):
                batches.append([])
                for batch in loader:
                    batches[-1].append(plain(batch))
                    drawn.append(Draws()[0])
        results.append((batches, drawn))
    assert all(each == results[0] for each in results)
    return results[0]


def mixed(samples):
    return [*data.default_collate(samples), random.random()]


@pytest.mark.parametrize("options", [{}, {"seed": 4}, {"collate_fn": mixed}], ids=list)
def test_augmentations(options):
    (first, second), _ = the_one_result(Draws, batch_size=5, shuffle=True, **options)
    numbers = [n for batch in first + second for column in batch[1:4] for n in column]
    assert len(set(numbers)) == 2 * 3 * 24


def test_the_loop_draws_as_if_there_were_no_loader():
    _, drawn = the_one_result(Draws, batch_size=5, shuffle=True, seed=1)
    seed_all(0)
    assert drawn == [Draws()[0] for _ in drawn]


@pytest.mark.parametrize("generator", [random.random, numpy.random.rand, lambda: torch.rand(())])
def test_a_draw_that_the_first_samples_did_not_make(generator):
    def build():
        return Calls(lambda index: float(generator()) if index % 17 == 16 else 0.0, 60)

    (first, second), _ = the_one_result(build, batch_size=4)
    assert len({number for batch in first + second for number in batch}) == 1 + 2 * 3


def test_a_sampler_that_draws_as_it_goes_follows_the_seed():
    class Lazy:
        def __iter__(self):
            return (random.randrange(24) for _ in range(30))

    (first, second), _ = the_one_result(Draws, batch_size=3, sampler=Lazy(), seed=2)
    assert first != second


def test_ranks_draw_alike_only_for_the_same_samples():
    def drawn(rank):
        return flat(
            DataLoader(Calls(lambda _: random.random()), 3, sampler=range(rank, 24, 2), seed=0)
        )

    assert drawn(0) == drawn(0) and set(drawn(0)).isdisjoint(drawn(1))


class Undivided(data.IterableDataset):
    def __iter__(self):
        return ((number, numpy.random.rand()) for number in range(10))


def test_a_stream_that_does_not_divide_itself_comes_once():
    (first, second), _ = the_one_result(Undivided, batch_size=4)
    assert [n for numbers, _ in first for n in numbers] == list(range(10)) and first != second


class AsksLate(data.IterableDataset):
    def __iter__(self):
        yield from range(8)
        info = data.get_worker_info()
        yield from range(8, 20)[info.id :: info.num_workers]


def test_a_stream_that_asks_late_is_told_that_it_is_alone():
    assert flat(DataLoader(AsksLate(), 2, num_workers=3)) == list(range(20))


class BuildsPipes(data.IterableDataset):
    def __iter__(self):
        yield from (
            IterableWrapper(range(30)).shuffle(seed=0).sharding_filter().map(lambda n: (n, pid(n)))
        )


@pytest.mark.parametrize("persistent", [False, True])
def test_a_filter_within_a_dataset_divides_it(persistent):
    loader = DataLoader(BuildsPipes(), None, num_workers=2, persistent_workers=persistent)
    first, second = ([*zip(*each, strict=True)] for each in epochs(loader))
    assert sorted(first[0]) == sorted(second[0]) == list(range(30)) and first[0] != second[0]
    assert len(set(first[1])) == 2


def noisy(number):
    return number, random.random()


@pytest.mark.parametrize("filtered", [False, True])
def test_a_pipe_that_ends_in_maps_has_its_plain_order(filtered):
    def build():
        pipe = IterableWrapper(range(22)).shuffle(seed=3)
        return (pipe.sharding_filter() if filtered else pipe).map(noisy)

    found, _ = the_one_result(build, batch_size=4)
    alone = build()
    for epoch in found:
        assert [n for numbers, _ in epoch for n in numbers] == [n for n, _ in alone]
    assert len(DataLoader(build(), 4)) == len(found[0]) == 6


def test_maps_before_a_pipes_own_batches_run_in_workers():
    pipe = IterableWrapper(range(41)).map(pid).batch(4, drop_last=True).collate().prefetch(2)
    loader = DataLoader(pipe, None, num_workers=2)
    batches = plain(list(loader))
    assert len(batches) == len(loader) == 10 and pid(0) not in {n for b in batches for n in b}


@pytest.fixture
def shards(tmp_path):
    for shard in range(10):
        lines = (json.dumps(100 * shard + line) for line in range(3 + shard))
        (tmp_path / f"{shard}.jsonl").write_text("\n".join(lines))
    return lambda: FileLister(str(tmp_path)).shuffle().sharding_filter().open_files().parse_jsonl()


RECORDS = [100 * shard + line for shard in range(10) for line in range(3 + shard)]


class Doubling(IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return (2 * number for number in self.source)


class Buffering(Doubling):
    def __iter__(self):
        self.held = list(self.source)
        while self.held:
            yield 2 * self.held.pop()


@pytest.mark.parametrize("stage", [Doubling, Buffering])
@pytest.mark.parametrize("options", [{}, {"seed": 1}], ids=list)
def test_files_are_read_as_shares_with_whole_batches(shards, stage, options):
    found, _ = the_one_result(
        lambda: stage(shards()).shuffle(buffer_size=5).map(noisy), batch_size=4, **options
    )
    for epoch in found:
        assert sorted(n // 2 for numbers, _ in epoch for n in numbers) == RECORDS
        assert [len(numbers) for numbers, _ in epoch] == [4] * 18 + [3]
        assert len({n for _, drawn in epoch for n in drawn}) == len(RECORDS)
    assert found[0] != found[1]


def test_shares_run_in_all_workers_also_persistent_ones(shards):
    def run(**options):
        loader = DataLoader(shards().map(lambda n: (n, pid(n))), None, seed=0, shares=6, **options)
        return [[*zip(*each, strict=True)] for each in epochs(loader, 3)]

    kept, new = run(num_workers=3, persistent_workers=True), run(num_workers=2)
    assert len({each for _, pids in kept for each in pids}) == 3
    assert kept[0][0] == new[0][0] and len({numbers for numbers, _ in kept}) == 3
    assert all(sorted(numbers) == RECORDS for numbers, _ in kept)


def test_shares_that_cannot_be_had_are_refused(shards):
    with pytest.raises(ValueError, match="Buffering cannot run as several passes"):
        iter(DataLoader(Buffering(shards()), shares=2))
    with pytest.raises(ValueError, match="sharding_filter"):
        iter(DataLoader(IterableWrapper(range(9)).flatmap(range), shares=2))


@settings(max_examples=40)
@given(trial=trials())
def test_each_sample_of_a_random_pipeline_comes_once(trial):
    def run(workers):
        found = []
        for number in range(trial.ranks):
            with as_rank(number, trial.ranks):
                rank = Rank(trial, number, lambda pipe: DataLoader(pipe, 4, num_workers=workers))
                found.append([flat(rank.begin(epoch)) for epoch in range(2)])
        return found

    try:
        found = run(0)
    except ValueError as error:
        assert any(fix in str(error) for fix in trial.fixes())
        return
    for epoch in zip(*found, strict=True):
        assert Counter(each for share in epoch for each in share) == trial.samples()
    assert run(2) == found


def test_without_torch_batches_are_numpys(python):
    python(
        """
        import sys
        sys.modules["torch"] = None
        import numpy, instrument
        from datapipes import DataLoader, IterableWrapper, get_worker_info

        class Rows:
            def __len__(self):
                return 21
            def __getitem__(self, index):
                return {"x": numpy.random.rand(200, 200), "y": index}

        class Divided:
            def __iter__(self):
                info = get_worker_info()
                return iter(range(info.id, 9, info.num_workers))

        def run(workers):
            loader = DataLoader(Rows(), 4, shuffle=True, seed=0, num_workers=workers)
            assert len(loader) == 6
            return [(b["x"].sum(), b["y"].tolist()) for _ in range(2) for b in loader]

        with instrument.profile() as prof:
            found = run(2)
        assert found == run(0) == run("auto") and found[:6] != found[6:]
        assert sorted(n for _, ns in found[:6] for n in ns) == list(range(21))
        assert {each.name: each.items for each in prof.stages()}["Rows"] == 42
        assert sorted(DataLoader(Divided(), None, num_workers=2)) == list(range(9))
        [batch] = DataLoader(IterableWrapper(range(3)).map(float), 3, num_workers=1)
        assert type(batch) is numpy.ndarray
    """,
        env={"PYTHONWARNINGS": "error::RuntimeWarning"},
    )
