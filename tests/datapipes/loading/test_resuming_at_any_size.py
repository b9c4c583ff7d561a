"""A job's state on other numbers of ranks and workers. Ranks run in turn in this process."""

import copy
import gzip
import io
import json
import pickle
import random
import shutil
import tarfile
from collections import Counter
from itertools import islice
from unittest import mock

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import Calls, Draws, plain
from the_law import STEPS, N, Own, Trial, as_rank
from torch.utils import data

from datapipes import (
    DataLoader,
    FileLister,
    IterableWrapper,
    IterDataPipe,
    ResumeError,
    SampleMultiplexer,
    accepting,
    merge_states,
)
from datapipes.epoch import jobs
from datapipes.epoch.jobs import Job
from datapipes.loading import cursors, pieces
from instrument.base.topology import Share


def stored(state):
    file = io.BytesIO()
    torch.save(json.loads(json.dumps(state)), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def job(build, ranks, state=None, steps=None, epoch=None):
    """Each rank's batches, and the job's state after them."""
    found, states = [], []
    for number in range(ranks):
        with as_rank(number, ranks):
            loader = build()
            if state is not None:
                loader.load_state_dict(state)
            if epoch is not None:
                loader.set_epoch(epoch)
            found.append([plain(each) for each in islice(loader, steps)])
            states.append(loader.state_dict())
    return found, stored(merge_states(states))


def samples(found):
    return [each for rank in found for batch in rank for each in batch]


def chain_of(build, sizes, steps, epoch=None):
    """All samples of an epoch whose job has these sizes in turn."""
    found, state = [], None
    for at, ranks in enumerate(sizes):
        batches, state = job(build, ranks, state, steps if at < len(sizes) - 1 else None, epoch)
        found += samples(batches)
        if all(each["progress"] is None for each in state["ranks"]):
            break
    return found


def with_snapshots(often):
    return mock.patch.object(cursors, "SNAPSHOTS_COST", 1e99 if often else 1e-99)


STATELESS = sorted(name for name, step in STEPS.items() if "cache" not in step.traits)


@settings(max_examples=80)
@given(
    steps=st.lists(st.sampled_from(STATELESS), max_size=4),
    at=st.integers(0, 4),
    sizes=st.lists(st.integers(1, 5), min_size=2, max_size=4),
    size=st.integers(1, 4),
    taken=st.integers(0, 5),
    often=st.booleans(),
)
def test_each_sample_of_a_random_pipeline_comes_once(steps, at, sizes, size, taken, often):
    trial = Trial([*steps[:at], "shard", *steps[at:]], 0, True, 0, 0, 0)
    with with_snapshots(often):
        found = chain_of(lambda: DataLoader(trial.build(), size, num_workers=0), sizes, taken, 1)
    assert Counter(found) == trial.samples() and len(found) >= N


@pytest.fixture
def corpus(tmp_path):
    """Documents of tokens that are all different, in compressed shards."""
    tokens, draw = iter(range(10**6)), random.Random(0)
    (folder := tmp_path / "corpus").mkdir()
    for name in "ab":
        for shard in range(6):
            with gzip.open(folder / f"{name}{shard}.jsonl.gz", "wt") as file:
                for _ in range(draw.randint(10, 30)):
                    print(list(islice(tokens, draw.randint(1, 9))), file=file)
    return folder


def documents(folder, name="*"):
    files = FileLister(str(folder), f"{name}*.gz").shuffle(seed=1).sharding_filter()
    return files.open_files("b").decompress().parse_jsonl()


def rows(folder, weight=3, **options):
    sources = {documents(folder, "a"): weight, documents(folder, "b"): 1}
    mix = SampleMultiplexer(sources, seed=0, **options).filter(lambda each: each[0] % 7 > 0)
    return mix.shuffle(buffer_size=8, seed=0).pack(5).shuffle(buffer_size=16, seed=0)


def tokens_of(found):
    return sorted(token for row in found for token in row)


@settings(max_examples=25)
@given(
    sizes=st.lists(st.integers(1, 7), min_size=2, max_size=4),
    taken=st.integers(1, 12),
    size=st.sampled_from([None, len]),
    draw=st.randoms(),
)
def test_each_token_of_a_packed_mix_comes_once(corpus, sizes, taken, size, draw):
    def build():
        workers = draw.choice([0, 0, 0, 2])
        return DataLoader(rows(corpus, size=size), 2, collate_fn=list, num_workers=workers)

    assert tokens_of(chain_of(build, sizes, taken)) == tokens_of(rows(corpus))


def noisy(row):
    return [*row, random.random(), numpy.random.rand()]


def a_half(row):
    return random.random() < 0.5


class Stream(data.IterableDataset):
    def __iter__(self):
        return ([number, random.random()] for number in range(23))


class OwnOrder:
    def __init__(self):
        self.random = random.Random(5)

    def __iter__(self):
        return iter(self.random.sample(range(24), 24))


def builds(folder):
    return {
        "shuffle": lambda **o: DataLoader(Draws(), 5, True, **o),
        "seed": lambda **o: DataLoader(Draws(), 4, True, seed=3, **o),
        "single": lambda **o: DataLoader(Draws(), None, True, seed=3, **o),
        "own sampler": lambda **o: DataLoader(Draws(), 4, sampler=OwnOrder(), **o),
        "stream": lambda **o: DataLoader(Stream(), 4, **o),
        "head": lambda **o: DataLoader(
            IterableWrapper([[n] for n in range(30)]).shuffle().map(noisy), 4, **o
        ),
        "shares": lambda **o: DataLoader(rows(folder).map(noisy).batch(9), None, **o),
        "random filter": lambda **o: DataLoader(
            documents(folder).filter(a_half), 7, collate_fn=list, seed=0, **o
        ),
    }


@pytest.mark.parametrize("kind", builds(None))
@pytest.mark.parametrize("often", [False, True])
def test_at_the_same_size_it_is_an_unbroken_run(corpus, kind, often):
    def two_epochs(loader, note):
        for _ in range(2):
            for batch in loader:
                found.append(plain(batch))
                note(loader)
            found.append("end")
            note(loader)

    def note(loader):
        states.append((stored(loader.state_dict()), torch.get_rng_state()))

    build, found, states = builds(corpus)[kind], [], []
    with with_snapshots(often):
        torch.manual_seed(0)
        note(loader := build(num_workers=2))
        two_epochs(loader, note)
    whole, end = found, found.index("end")
    for at in (0, 1, end // 2, end - 1, end, end + 1):
        found, loader = [], build(num_workers=at % 2)
        loader.load_state_dict(states[at][0])
        assert stored(loader.state_dict()) == states[at][0]
        torch.set_rng_state(states[at][1])
        two_epochs(loader, lambda _: None)
        assert found[: len(whole) - at] == whole[at:], at


def sampled(size=4, count=101, **options):
    rank, ranks = jobs.current().rank
    sampler = data.DistributedSampler(range(count), ranks, rank, seed=2)
    return DataLoader(range(count), size, sampler=sampler, **options)


@settings(max_examples=60)
@given(
    sizes=st.lists(st.integers(1, 5), min_size=2, max_size=4, unique=True),
    count=st.integers(70, 130),
    size=st.integers(2, 3),
    taken=st.integers(1, 2),
)
def test_a_distributed_samplers_rest_comes_once_in_even_steps(sizes, count, size, taken):
    found, state = [], None
    for ranks in sizes:
        steps = None if ranks == sizes[-1] else taken
        batches, state = job(lambda: sampled(size, count, num_workers=0), ranks, state, steps, 3)
        assert len({len(each) for each in batches}) == 1
        found += samples(batches)
    assert sorted(found) == list(range(count))
    assert (
        job(lambda: sampled(size, count), 2, state, epoch=4)[0]
        == (job(lambda: sampled(size, count), 2, epoch=4)[0])
    )


def test_a_later_epoch_that_is_set_begins_and_an_earlier_one_resumes():
    first, state = job(sampled, 2, steps=3, epoch=5)
    whole = job(sampled, 2, epoch=5)[0]
    for epoch in (None, 0, 5):
        rest = job(sampled, 2, state, epoch=epoch)[0]
        assert [a + b for a, b in zip(first, rest, strict=True)] == whole
    assert job(sampled, 2, state, epoch=6)[0] == job(sampled, 2, epoch=6)[0]


def test_with_a_fixed_number_of_shares_each_global_step_is_the_same(corpus):
    def build():
        return DataLoader(rows(corpus).map(noisy), 2, collate_fn=list, seed=1, shares=6)

    def steps(ranks, state, count):
        found, state = job(build, ranks, state, count * (each := 6 // ranks))
        return [sorted(samples(r[n * each :][:each] for r in found)) for n in range(count)], state

    whole = steps(1, None, 8)[0]
    assert all(steps(ranks, None, 8)[0] == whole for ranks in (2, 6))
    found, state = [], None
    for ranks in (3, 6, 1, 2):
        some, state = steps(ranks, state, 2)
        found += some
    assert found == whole
    assert tokens_of(row[:-2] for row in samples(job(build, 4)[0])) == tokens_of(rows(corpus))


def test_all_new_ranks_have_about_as_much():
    def build():
        return DataLoader(IterableWrapper(range(3000)).shuffle().sharding_filter(), 5)

    _, state = job(build, 2, steps=10)
    for ranks in (7, 3):
        found, _ = job(build, ranks, state)
        assert max(map(len, found)) - min(map(len, found)) <= 5
        _, state = job(build, ranks, state, steps=5)


def test_dealing_is_whole_and_even_for_8192_shares():
    every = [
        pieces.Piece(Job(Share(rank, 1024), Share(worker, 8)), {}, 0, 0, 1)
        for rank in range(1024)
        for worker in range(8)
    ]
    for ranks in (3, 1000, 30_000):
        some = [pieces.dealt(every, Share(rank, ranks)) for rank in (0, 1, 2)]
        for mine in some:
            assert sum(each.is_cut for each in mine) <= 2
            due = len(every) * pieces.WHOLE / ranks
            assert sum(each.high - each.low for each in mine) == pytest.approx(due, rel=1 / 16)


def test_a_state_grows_no_faster_than_its_shares(corpus):
    [entry] = job(lambda: DataLoader(rows(corpus), 2, collate_fn=list), 1, steps=9)[1]["ranks"]

    def size(ranks):
        parts = (copy.deepcopy(entry) | {"rank": n, "ranks": ranks} for n in range(ranks))
        return len(pickle.dumps(merge_states({"version": 2, "ranks": [each]} for each in parts)))

    assert size(256) <= 16.2 * size(16)


def test_missing_ranks_and_other_steps_are_refused():
    def state_of(rank, steps, epochs=0):
        with as_rank(rank, 2):
            loader = sampled()
            for _ in range(epochs):
                list(loader)
            list(islice(loader, steps))
            return loader.state_dict()

    for state, text in [
        (state_of(0, 3), "lacks 1 of them, such as rank 1"),
        ([state_of(0, 3), state_of(1, 4)], "counts 4 steps, and that of rank 0 counts 3"),
        (
            [state_of(0, 3), state_of(1, 3, epochs=1)],
            "counts 0 passes, and that of rank 1 counts 1",
        ),
        ({"version": 2}, "no state of a datapipes.DataLoader"),
    ]:
        with pytest.raises(ResumeError, match=text):
            sampled().load_state_dict(state)
    with as_rank(1, 2), pytest.raises(ResumeError, match=r"that of rank 0.*JobState"):
        sampled().load_state_dict(state_of(0, 3))


class Keeping(Own):
    def __iter__(self):
        self.items = iter(self.source)
        yield from self.items


def numbers():
    return IterableWrapper(range(40)).sharding_filter()


@pytest.mark.parametrize(
    ("build", "text"),
    [
        (lambda: DataLoader(range(40), 2), "not torch's DistributedSampler"),
        (lambda: DataLoader(Stream(), 2), "a stream is resumed by reading it again"),
        (lambda: DataLoader(IterableWrapper(range(40)), 2), "sharding_filter"),
        (lambda: DataLoader(numbers().in_memory_cache(), 2), "keep the old share"),
        (lambda: DataLoader(Keeping(numbers().cycle()), 2), "would never end"),
    ],
)
def test_what_cannot_be_divided_anew_is_refused(build, text):
    _, state = job(build, 2, steps=2)
    with pytest.raises(ResumeError, match=text):
        job(build, 1, state)


def test_a_sampler_that_does_not_repeat_is_refused():
    class Lazy:
        def __iter__(self):
            return (random.SystemRandom().randrange(10**6) for _ in range(30))

    def build():
        return DataLoader(range(10**6), 3, sampler=Lazy())

    _, state = job(build, 1, steps=4)
    with pytest.raises(ResumeError, match="other indices"):
        job(build, 1, state)
    with accepting("order"):
        assert len(job(build, 1, state)[0][0]) == 6


@pytest.mark.parametrize("ranks", [(1, 1, 1), (2, 2, 3), (2, 3, 2)])
@pytest.mark.parametrize("kind", ["sampler", "pipe", "own batches"])
def test_another_batch_size(corpus, kind, ranks):
    def build(size):
        if kind == "sampler":
            return lambda: sampled(size) if ranks[0] > 1 else DataLoader(range(101), size, True)
        if kind == "pipe":
            return lambda: DataLoader(rows(corpus), size, collate_fn=list)
        return lambda: DataLoader(rows(corpus).batch(size), None)

    found, state = job(build(4), ranks[0], steps=3)
    with pytest.raises(ResumeError, match=r'was 4, and is now 3.*accepting\("batch_size"\)'):
        job(build(3), ranks[1], state)
    with accepting("batch_size"):
        second, state = job(build(3), ranks[1], state, steps=2)
        third, _ = job(build(5), ranks[2], state)
    assert {len(batch) for rank in second for batch in rank} == {3}
    found = samples(found + second + third)
    if kind == "sampler":
        assert sorted(found) == list(range(101))
    else:
        assert tokens_of(found) == tokens_of(rows(corpus))


@pytest.mark.parametrize("size", [None, len])
@pytest.mark.parametrize("ranks", [2, 5])
def test_other_weights(corpus, size, ranks):
    def build(weight):
        return lambda: DataLoader(rows(corpus, weight, size=size), 2, collate_fn=list)

    found, state = job(build(3), 2, steps=7)
    with pytest.raises(ResumeError, match=r'weights has changed.*accepting\("weights"\)'):
        job(build(0.1), ranks, state)
    with accepting("weights"):
        second, state = job(build(0.1), ranks, state, steps=2)
    third, _ = job(build(0.1), 3, state)
    assert tokens_of(samples(found + second + third)) == tokens_of(rows(corpus))
    if ranks == 5:
        with accepting("weights"), pytest.raises(ResumeError, match="cannot change before"):
            job(build(1), 5, state)


def test_a_moved_folder_just_works(corpus, tmp_path):
    def build(folder):
        return lambda: DataLoader(rows(folder), 2, collate_fn=list)

    found, state = job(build(corpus), 2, steps=5)
    whole = job(build(corpus), 2)[0]
    moved = shutil.move(corpus, tmp_path / "elsewhere")
    assert [a + b for a, b in zip(found, job(build(moved), 2, state)[0], strict=True)] == whole


def test_a_pipeline_that_reads_the_loader_ahead_has_its_state():
    def build():
        loader = DataLoader(range(300), 2, True, collate_fn=list, seed=0)
        return loader, iter(IterableWrapper(loader).prefetch(4))

    (loader, batches), (_, again) = build(), build()
    list(islice(batches, 70))
    with pytest.raises(ResumeError, match="ahead of the loop"):
        loader.state_dict()
    again.load_state_dict(stored(batches.state_dict()))
    assert list(again) == list(batches)


@pytest.mark.parametrize("kind", ["seed", "head", "shares"])
def test_persistent_workers_resume_too(corpus, kind):
    def build():
        torch.manual_seed(0)
        return builds(corpus)[kind](num_workers=2, persistent_workers=True)

    loader, again = build(), build()
    list(loader)
    next(batches := iter(loader))
    again.load_state_dict(loader.state_dict())
    generator = torch.get_rng_state()
    rest = plain([list(batches), list(loader)])
    torch.set_rng_state(generator)
    assert plain([list(again), list(again)]) == rest


class Counting(IterDataPipe):
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        yield from random.Random(self.epoch).sample(range(10), 10)


class Stateful(IterDataPipe):
    laps = given = 0

    def __iter__(self):
        while self.given < 10:
            self.given += 1
            yield random.Random(self.laps).sample(range(10), 10)[self.given - 1]
        self.laps, self.given = self.laps + 1, 0

    def state_dict(self):
        return [self.laps, self.given]

    def load_state_dict(self, state):
        self.laps, self.given = state


class CountingSampler:
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(range(10), 10))


CARRYING = {
    "count": lambda: DataLoader(Counting(), 3),
    "state": lambda: DataLoader(Stateful(), 3),
    "cache": lambda: DataLoader(IterableWrapper(range(10)).shuffle(seed=1).in_memory_cache(), 3),
    "loader": lambda: DataLoader(IterableWrapper(DataLoader(range(10), None, True, seed=1)), 3),
    "sampler": lambda: DataLoader(range(10), 3, sampler=CountingSampler()),
    "seed": lambda: DataLoader(range(10), 3, True, seed=0),
}


@pytest.mark.parametrize("kind", CARRYING)
def test_later_epochs_follow_from_any_moment_also_in_a_used_loader(kind):
    loader, epochs, states = CARRYING[kind](), [], []
    for epoch in range(4):
        batches, found = iter(loader), []
        while True:
            states.append((epoch, len(found), stored(loader.state_dict())))
            if (batch := next(batches, None)) is None:
                break
            found.append(plain(batch))
        epochs.append(found)
        states.append((epoch + 1, 0, stored(loader.state_dict())))
    for epoch, step, state in states[:12]:
        for again in [CARRYING[kind]()] + [loader] * (kind in ("sampler", "seed", "state")):
            again.load_state_dict(state)
            assert plain([list(again), list(again)]) == [epochs[epoch][step:], epochs[epoch + 1]]


@pytest.mark.parametrize("source", [Counting, Stateful])
@pytest.mark.parametrize("steps", [0, 1, 3])
@pytest.mark.parametrize("ranks", [1, 3])
def test_a_sources_own_epochs_stay_alike_on_new_ranks(source, steps, ranks):
    def build():
        return DataLoader(source().sharding_filter(), 2)

    found, states = [], []
    for rank in range(2):
        with as_rank(rank, 2):
            list(loader := build())
            found.append(plain(list(islice(iter(loader), steps))))
            states.append(loader.state_dict())
    rest, state = job(build, ranks, states)
    assert sorted(samples(found + rest)) == list(range(10))
    assert sorted(samples(job(build, ranks, state)[0])) == list(range(10))


def test_ranks_that_passed_over_different_batches_are_not_divided_anew():
    def build():
        rank, ranks = jobs.current().rank
        sampler = data.DistributedSampler(range(12), ranks, rank, shuffle=False)
        return DataLoader(Calls(lambda n: 1 / (n - 2), 12), sampler=sampler, skip_errors=1)

    with pytest.raises(ResumeError, match="passed over a batch"):
        job(build, 3, job(build, 2, steps=3)[1])


def test_a_stream_that_came_out_of_order_is_refused():
    class Divided(data.IterableDataset):
        def __iter__(self):
            return iter(range(data.get_worker_info().id, 20, 2))

    def build():
        return DataLoader(Divided(), num_workers=2, in_order=False)

    with pytest.raises(ResumeError, match="in_order=False"):
        job(build, 1, job(build, 1, steps=5)[1])


def test_a_source_may_reuse_its_buffer_before_a_map():
    class Reusing(Own):
        def __iter__(self):
            buffer = numpy.zeros(1)
            for buffer[0] in self.source:
                yield {"x": buffer}

    pipe = Reusing(range(9)).map(lambda row: int(row["x"][0]))
    assert samples([plain(list(DataLoader(pipe, 4)))]) == list(range(9))


@pytest.mark.parametrize("files", [1, 2])
def test_members_of_a_compressed_tar_are_mapped(tmp_path, files):
    for number in range(files):
        with tarfile.open(tmp_path / f"{number}.tar.gz", "w:gz") as tar:
            for member in range(10 * number, 10 * number + 10):
                (info := tarfile.TarInfo(f"{member}.txt")).size = len(text := b"%d" % member)
                tar.addfile(info, io.BytesIO(text))
    members = FileLister(str(tmp_path)).sharding_filter().open_files("b").load_from_tar()
    loader = DataLoader(members.map(lambda pair: int(pair[1].read())), 4, num_workers=2)
    assert sorted(samples([plain(list(loader))])) == list(range(10 * files))
