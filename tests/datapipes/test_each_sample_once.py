"""The law of sharding, with the ranks played one after the other in this process."""

import random
from collections import Counter
from itertools import islice

import pytest
from hypothesis import example, given, settings
from the_law import Trial, as_rank, assert_the_law_holds, trials

import datapipes
import instrument
from datapipes import (
    FileLister,
    IterableWrapper,
    IterDataPipe,
    SampleMultiplexer,
    SequenceWrapper,
    ShardingError,
)
from datapipes.epoch import jobs
from instrument.base.topology import Share

N = 120
pytestmark = pytest.mark.filterwarnings("error")


@settings(max_examples=200)
@given(trials())
@example(Trial(["shard", "shuffle", "cache on a half"], 2, False, None, 1, 0.6))
@example(Trial(["inner", "mix", "cache on a half", "shard"], 1, False, 7, 1, 0.05))
@example(Trial(["shard", "inner", "cache on a copy"], 3, False, None, 1, 0.1))
def test_each_sample_comes_once_and_unchanged_also_across_a_resume(trial):
    assert_the_law_holds(trial)


def by_rank(build, ranks, read=list):
    found = []
    for number in range(ranks):
        with as_rank(number, ranks):
            found.append(read(build()))
    return found


def shuffled_share():
    return IterableWrapper(range(N)).shuffle(seed=0).sharding_filter()


def test_a_loop_that_stops_early_gets_other_samples_each_time():
    with as_rank(0, 2):
        pipe = shuffled_share()
        assert len({frozenset(islice(pipe, 5)) for _ in range(4)}) == 4


def test_set_epoch_gives_a_rank_another_share_of_the_same_size():
    with as_rank(1, 7):
        pipe, shares = shuffled_share(), set()
        for epoch in range(4):
            pipe.set_epoch(epoch)
            shares.add(frozenset(iter(pipe)))
        assert len(shares) == 4 and set(map(len, shares)) == {len(pipe)}


def test_a_filter_that_cannot_move_ahead_of_a_shuffle_needs_set_epoch():
    with as_rank(0, 2):
        pipe = IterableWrapper(range(N)).shuffle().header(100).sharding_filter()
        first = list(pipe)
        with pytest.raises(ShardingError, match="set_epoch"):
            list(pipe)
        pipe.set_epoch(1)
        assert list(pipe) != first


def test_a_cache_keeps_its_share_though_only_some_ranks_have_filled_theirs():
    pipes = [
        IterableWrapper(range(101)).shuffle().sharding_filter().in_memory_cache() for _ in "ab"
    ]
    for epoch in range(3):
        got = []
        for rank, pipe in enumerate(pipes):
            with as_rank(rank, 2):
                pipe.set_epoch(epoch)
                if rank and not epoch:
                    next(iter(pipe))
                else:
                    got += pipe
        assert epoch == 0 or sorted(got) == list(range(101))


def test_one_process_can_run_several_shares_at_once():
    pipe, shares = IterableWrapper(range(N)).sharding_filter().shuffle(seed=0), []
    for number in range(3):
        with jobs.assuming(rank=Share(number, 3), has_ranks=True):
            shares.append(iter(pipe))
    assert sorted(n for step in zip(*shares, strict=True) for n in step) == list(range(N))


def corpus(folder, name, files, rows):
    (folder / name).mkdir()
    for number in range(files):
        lines = (f'"{name} {number} {row}"\n' for row in range(rows))
        (folder / name / f"{number}.jsonl").write_text("".join(lines))
    return lambda: FileLister(folder / name).shuffle().sharding_filter().open_files().parse_jsonl()


@pytest.mark.parametrize("files", [1, 2, 3])
def test_with_fewer_files_than_ranks_all_have_work(files, tmp_path):
    shares = by_rank(corpus(tmp_path, "books", files, 30), 5)
    rows = Counter(str(row) for share in shares for row in share)
    assert all(shares) and len(rows) == 30 * files and set(rows.values()) == {1}


def test_a_mix_keeps_its_weights_and_ranks_draw_apart(tmp_path):
    web, books = corpus(tmp_path, "web", 8, 30), corpus(tmp_path, "books", 1, 30)
    draws = by_rank(
        lambda: SampleMultiplexer({web().cycle(): 1, books().cycle(): 1}, seed=0),
        4,
        lambda mix: tuple("books" in str(row) for row in islice(mix, 400)),
    )
    assert all(160 < sum(each) < 240 for each in draws) and len(set(draws)) == 4


def test_a_mix_that_would_lose_its_weights_is_an_error():
    books = IterableWrapper(["books"]).sharding_filter().cycle()
    mix = SampleMultiplexer({IterableWrapper(range(N)).sharding_filter(): 1, books: 1})
    with as_rank(2, 4), pytest.raises(ShardingError, match="nothing for this worker or rank"):
        list(iter(mix))
    with pytest.raises(ValueError, match=r"source 2 of the mix, .* is empty"):
        list(SampleMultiplexer({IterableWrapper("ab"): 1, IterableWrapper([]): 1}))


def test_a_reader_with_nothing_to_do_is_a_finding():
    books = IterableWrapper(["books"]).sharding_filter().named("books")
    with as_rank(2, 4), instrument.profile() as prof:
        assert "books" not in list(books.concat(IterableWrapper(range(N)).sharding_filter()))
    [text] = [each.text for each in prof.diagnose().findings if each.kind == "empty_shard"]
    assert text.startswith("books has fewer items (1)")


def test_a_map_style_shuffle_is_divided_too():
    shares = by_rank(lambda: SequenceWrapper(range(N)).shuffle().sharding_filter(), 3)
    assert sorted(n for share in shares for n in share) == list(range(N))


def test_a_set_of_names_is_divided_alike_in_every_process(python):
    source = """
        from datapipes import IterableWrapper
        names = {f"file{number}" for number in range(20)}
        print(*IterableWrapper(names).sharding_filter())
        print(*IterableWrapper([names]).flatmap().sharding_filter())
    """
    env = {"WORLD_SIZE": "2", "PYTHONHASHSEED": "random"}
    said = "".join(python(source, env=env | {"RANK": rank}).stdout for rank in "01")
    assert Counter(said.split()) == {f"file{number}": 2 for number in range(20)}


class Shuffling(IterDataPipe):
    def __init__(self, order):
        self.order = order

    def __iter__(self):
        yield from self.order(list(range(N)))


def inner(number):
    return IterableWrapper(range(4)).sharding_filter()


@pytest.mark.parametrize(
    ("pipe", "cause"),
    [
        (IterableWrapper({object(), object()}), "a set of objects"),
        (IterableWrapper(range(9)).parallel_map(abs, 2, ordered=False), "with ordered=False"),
        (inner(0).concat(IterableWrapper("ab")), "only some of its inputs are sharded"),
        (IterableWrapper(range(9)).flatmap(inner), "within a pipeline that is sharded"),
        (inner(0).flatmap(lambda n: list(inner(n))).prefetch(1), "within a pipeline that is"),
    ],
)
def test_what_ranks_would_not_agree_on_is_an_error(pipe, cause):
    with as_rank(0, 2), pytest.raises(ShardingError, match=f"would lose samples: .*{cause}"):
        list(iter(pipe.sharding_filter()))


@pytest.mark.parametrize(
    "pipe",
    [
        Shuffling(sorted).sharding_filter(),
        inner(0).parallel_map(abs, 2, ordered=False).sharding_filter(),
        Shuffling(sorted).map(lambda x: x + random.random()).shuffle().sharding_filter(),
        IterableWrapper(range(N)).sharding_filter().filter(lambda x: random.random() < 0.9),
        IterableWrapper(range(9)).flatmap(inner).concat(inner(0)),
    ],
)
def test_their_harmless_look_alikes_are_not(pipe):
    with as_rank(0, 2):
        assert list(iter(pipe))


@pytest.fixture
def forget_ranks():
    yield
    datapipes.set_data_parallel()


@pytest.mark.usefixtures("forget_ranks")
@pytest.mark.parametrize(
    "names", ["SLURM_PROCID SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE"]
)
def test_a_launchers_tasks_must_be_told_whether_they_share(names, monkeypatch):
    pipe = IterableWrapper(range(4)).sharding_filter()
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURM_NTASKS", "4")  # as in a batch script, which is one process
    assert list(pipe) == [0, 1, 2, 3]
    for name, value in zip(names.split(), "12", strict=True):
        monkeypatch.setenv(name, value)
    datapipes.set_data_parallel()
    with pytest.raises(ShardingError, match="one of 2 tasks"):
        list(pipe)
    datapipes.set_data_parallel(rank=0, size=1)
    assert list(pipe) == [0, 1, 2, 3]
    datapipes.set_data_parallel("launcher")
    assert list(pipe) == [1, 3]
    with as_rank(2, 4):  # each task is a torchrun
        datapipes.set_data_parallel("launcher")
        assert list(pipe) == [2]


@pytest.mark.usefixtures("forget_ranks")
def test_ranks_of_one_model_get_the_same_samples():
    got = []
    for rank in range(4):
        with as_rank(rank, 4):
            datapipes.set_data_parallel(rank=rank // 2, size=2)
            got.append(list(IterableWrapper(range(N)).shuffle().sharding_filter()))
    assert got[0] == got[1] and got[2] == got[3] and sorted(got[0] + got[2]) == list(range(N))
    with pytest.raises(ValueError, match="rank must be below size"):
        datapipes.set_data_parallel(rank=2, size=2)
