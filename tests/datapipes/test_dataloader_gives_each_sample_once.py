import json
import os
import random
import sys

import pytest
import torch
from run_files import journal_files
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from worker_errors import raises_from_workers
from workloads import by_name, identity, rows, with_pid

import export
import instrument
from datapipes import (
    SHARDING_PRIORITIES,
    IterableWrapper,
    IterDataPipe,
    SequenceWrapper,
    ShardingError,
)
from datapipes.iter import progress

EVERY = list(range(40))
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def build(seed=None):
    return IterableWrapper(EVERY).shuffle(seed=seed).sharding_filter().map(identity)


def epochs(loader, count=3):
    return [list(loader) for _ in range(count)]


def assert_whole_and_fresh(orders):
    assert all(sorted(order) == EVERY for order in orders)
    assert len({tuple(order) for order in orders}) == len(orders)


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (3, False), (2, True)])
def test_each_sample_once_in_a_new_and_repeatable_order(workers, persistent):
    def run(seed):
        options = {"num_workers": workers, "persistent_workers": persistent}
        return epochs(DataLoader(build(seed), batch_size=None, shuffle=False, **options))

    assert_whole_and_fresh(run(None))
    alone = build(5)
    assert run(5) == epochs(alone) != run(6)
    torch.manual_seed(0)
    first = run(None)
    torch.manual_seed(0)
    assert run(None) == first


@pytest.mark.parametrize("persistent", [False, True])
def test_a_pipeline_built_inside_the_worker_after_an_early_break(persistent):
    class Building(IterableDataset):
        def __iter__(self):
            return iter(build())

    loader = DataLoader(Building(), None, num_workers=2, persistent_workers=persistent)
    next(iter(loader))
    assert_whole_and_fresh(epochs(loader))


@pytest.mark.parametrize("context", ["fork", "spawn", "forkserver"])
def test_workers_that_ran_before_enable_are_in_the_profile(context):
    pipe = build().map(with_pid)
    loader = DataLoader(
        pipe, None, num_workers=2, persistent_workers=True, multiprocessing_context=context
    )
    before = list(loader)
    with instrument.profile() as prof:
        during = list(loader)
    after = list(loader)
    assert_whole_and_fresh([[item for item, _ in each] for each in (before, during, after)])

    spans = rows(prof, name="Mapper(with_pid)", outcome="ok")
    assert {(row["pid"], row["worker"]) for row in spans} == {(during[0][1], 0), (during[1][1], 1)}
    assert sorted(row["step"] for row in spans) == EVERY
    taken = {row["step"]: row for row in rows(prof, name="DataLoader", outcome="ok")}
    for row in spans:  # one clock: a sample is made before the loop has it
        step = taken[row["step"]]
        assert row["start_ns"] + row["duration_ns"] < step["start_ns"] + step["duration_ns"]
    with instrument.profile() as alone:
        list(build().map(with_pid))
    assert by_name(prof)["Mapper(with_pid)"].items == 40
    assert all(by_name(prof)[row.name].stage_id == row.stage_id for row in alone.stages())


def test_short_lived_workers_share_a_few_files():
    def usage():
        files = [entry.stat().st_size for entry in journal_files(prof.directory)]
        return len(files), len(os.listdir("/dev/fd")), sum(files)

    loader = DataLoader(build(), batch_size=20, num_workers=2, collate_fn=identity)
    with instrument.profile(max_bytes=120_000) as prof:
        epochs(loader, 30)
        early = usage()
        epochs(loader, 70)
        late = usage()
    assert late[0] == early[0] == 6 and late[1] <= early[1] + 4 and late[2] <= 3 * 120_000
    assert by_name(prof)["Mapper(identity)"].items == 4000
    spans = sum(row.count + row.exhausted for row in prof.key_averages())
    assert 0 < prof.dropped == spans - len(prof.function_events)


def test_a_progress_bar_adds_no_files_after_its_first_epoch(monkeypatch):
    monkeypatch.setattr(progress, "REFRESH_S", 0)
    monkeypatch.setattr(progress, "WINDOW_S", 0)
    loader = DataLoader(build(), batch_size=10, num_workers=2, collate_fn=identity)
    with instrument.profile() as prof:
        epochs(IterableWrapper(loader, deepcopy=False).progress(), 1)
        early = {each.name for each in journal_files(prof.directory)}
        epochs(IterableWrapper(loader, deepcopy=False).progress(), 5)
        assert {each.name for each in journal_files(prof.directory)} == early
    assert by_name(prof)["Mapper(identity)"].items == 6 * 40


def test_a_later_epochs_workers_never_hide_a_shared_journal_from_readers(monkeypatch, tmp_path):
    removed, unlink = tmp_path / "removed", os.unlink
    removed.touch()

    def unlink_and_tell(path, **options):
        unlink(path, **options)
        if os.fspath(path).endswith((".totals", ".spans")):
            with removed.open("a") as file:
                print(path, file=file)

    loader = DataLoader(
        build(), 10, num_workers=2, collate_fn=identity, multiprocessing_context="fork"
    )
    with instrument.profile() as outer, instrument.profile() as inner:
        monkeypatch.setattr(os, "unlink", unlink_and_tell)
        epochs(loader, 3)
        assert removed.read_text() == ""
    assert [by_name(prof)["Mapper(identity)"].items for prof in (outer, inner)] == [3 * 40] * 2


def test_a_profile_for_each_epoch_does_not_grow_the_outer_ones_rings():
    pipe = IterableWrapper(range(4000)).sharding_filter().batch(2000)
    with instrument.profile(max_bytes=200_000) as outer:
        for _ in range(12):
            with instrument.profile(max_bytes=200_000):
                list(DataLoader(pipe, None, num_workers=2, collate_fn=len))
    rings = [entry for entry in os.scandir(outer.directory) if entry.name.endswith(".spans")]
    assert 0 < sum(entry.stat().st_size for entry in rings) <= 2 * 2 * 200_000
    spans = sum(row.count + row.exhausted for row in outer.key_averages())
    assert outer.dropped + len(outer.function_events) == spans > 12 * 12_000


class Making(IterDataPipe):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        yield from self.make()


def own_part():
    worker = get_worker_info()
    return EVERY[worker.id :: worker.num_workers]


def own_floats():
    return [[n / 2] for n in own_part()]


def own_order():
    return random.Random().sample(EVERY, len(EVERY))


@pytest.mark.parametrize(
    ("pipe", "cause"),
    [
        (IterableWrapper(EVERY), "no sharding stage after it"),
        (IterableWrapper(EVERY).shuffle().batch(2), "no sharding stage after it"),
        (build().concat(IterableWrapper(EVERY)), "no sharding stage after it"),
        (Making(EVERY.copy).map(identity), "Making has no sharding stage after it"),
        (Making(own_order), "Making has no sharding stage after it"),
        (Making(own_order).sharding_filter(), "Making yields other items in another worker"),
        (Making(own_floats).sharding_filter(), "Making yields other items in another worker"),
        (build().zip(IterableWrapper(EVERY)), "zip would pair a share"),
        (
            IterableWrapper(EVERY).sharding_filter().random_split({"a": 1}, 0, target="a"),
            "Shard after",
        ),
        (Making(own_part).sharding_filter(), "drop the filter if it divides its items by itself"),
        (
            IterableWrapper(EVERY).filter(lambda n: random.random() < 0.5).sharding_filter(),
            "Filter.* yields other items in another worker",
        ),
    ],
)
def test_workers_that_would_lose_or_repeat_samples_raise(pipe, cause):
    with raises_from_workers(ShardingError, match=cause):
        list(iter(DataLoader(pipe, None, num_workers=2)))


@pytest.mark.parametrize(
    "pipe",
    [
        Making(own_part).shuffle(),
        Making(EVERY.copy).sharding_filter(),
        IterableWrapper(EVERY).map(lambda n: n + random.random() / 2).shuffle().sharding_filter(),
        IterableWrapper(EVERY).map(lambda n: f"/scratch/{os.getpid()}/{n}").sharding_filter(),
    ],
)
def test_their_look_alikes_run(pipe):
    items = iter(DataLoader(pipe, None, num_workers=2))
    assert sorted(int(float(os.path.basename(str(item)))) for item in items) == EVERY


def test_workers_that_divide_their_data_may_yield_the_same():
    halves = Making(lambda: [n // 2 for n in own_part()])
    assert sorted(DataLoader(halves, None, num_workers=2)) == [n // 2 for n in EVERY]


def test_a_dataset_may_augment_before_the_filter():
    class Dropping(torch.utils.data.Dataset):
        def __getitem__(self, index):
            return EVERY[index], random.randrange(99)

    rows = DataLoader(IterableWrapper(Dropping()).sharding_filter(), None, num_workers=2)
    assert sorted(number for number, _ in rows) == EVERY


def test_what_the_users_code_makes_of_one_file_is_not_divided(tmp_path):
    class Pairs(IterableDataset):
        def __iter__(self):
            texts = (int(text) for _, text in files.open_files().readlines())
            return zip(texts, texts, strict=True)

    (tmp_path / "only").write_text("".join(f"{n}\n" for n in EVERY))
    files = IterableWrapper([tmp_path / "only"]).sharding_filter()
    assert list(DataLoader(Pairs(), None, num_workers=2)) == [[n, n + 1] for n in EVERY[::2]]
    rows = files.flatmap(lambda path: [float(n) for n in own_order()])
    assert sorted(DataLoader(rows, None, num_workers=2)) == EVERY


@pytest.mark.parametrize("batch_size", [None, 3])
@pytest.mark.parametrize("after", [identity, lambda pipe: pipe.batch(8)])
@pytest.mark.parametrize("workers", [0, 3])
def test_the_length_of_a_loader_counts_each_workers_last_batch(after, batch_size, workers):
    loader = DataLoader(after(build()), batch_size, num_workers=workers, collate_fn=identity)
    assert len(loader) == sum(1 for _ in loader)


def test_shuffle_true_is_accepted_as_for_torchs_pipes():
    assert_whole_and_fresh(epochs(DataLoader(IterableWrapper(EVERY), None, True)))
    loader = DataLoader(dataset=build(5), batch_size=None, shuffle=True)
    assert epochs(loader) == epochs(build(5))


def test_a_profile_knows_where_the_sharding_is():
    """The advice that follows from this is tested on made-up measurements."""

    def before_the_filter(pipe, workers):
        with instrument.profile() as prof:
            list(DataLoader(pipe, 2, num_workers=workers))
        sharding = [each for each in prof.capture().catalog.stages if each.definition.shards]
        return [each.definition.label for site in sharding for each in site.inputs]

    source = IterableWrapper(EVERY)
    assert before_the_filter(source.filter(bool).sharding_filter(), 2) == ["Filter(bool)"]
    assert before_the_filter(source.filter(bool), 0) == []
    assert before_the_filter(source.sharding_filter().filter(bool), 0) == ["IterableWrapper"]


def test_map_style_pipes():
    loader = DataLoader(SequenceWrapper(EVERY).map(identity), 8, shuffle=True, num_workers=2)
    with instrument.profile() as prof:
        assert sorted(torch.cat(list(loader)).tolist()) == EVERY
    assert sorted(int(row["key"]) for row in rows(prof, name="Mapper(identity)")) == EVERY


@pytest.mark.parametrize("second", [None, SHARDING_PRIORITIES.MULTIPROCESSING])
def test_rank_and_worker_stages_compose(monkeypatch, second):
    monkeypatch.setenv("WORLD_SIZE", "3")
    got = []
    for rank in range(3):
        monkeypatch.setenv("RANK", str(rank))
        pipe = IterableWrapper(EVERY).shuffle().sharding_filter(SHARDING_PRIORITIES.DISTRIBUTED)
        got += DataLoader(pipe.shuffle().sharding_filter(second), None, num_workers=2)
    assert sorted(got) == EVERY


@pytest.mark.parametrize(
    "only_on_rank_0",
    [
        lambda pipe: pipe.progress(disable=True),
        lambda pipe: pipe.named("mine"),
        lambda pipe: (next(iter(pipe)), pipe)[1],
    ],
)
def test_ranks_agree_on_a_shuffle_though_their_pipelines_differ(monkeypatch, only_on_rank_0):
    monkeypatch.setenv("WORLD_SIZE", "2")
    got = []
    for rank, change in enumerate([only_on_rank_0, identity]):
        monkeypatch.setenv("RANK", str(rank))
        both = IterableWrapper(EVERY[:20]).concat(change(IterableWrapper(EVERY[20:])))
        got += both.shuffle().sharding_filter()
    assert sorted(got) == EVERY
    pairs = IterableWrapper(EVERY).shuffle().zip(IterableWrapper(EVERY).shuffle())
    assert any(left != right for left, right in pairs)


def test_workers_agree_on_shards_however_many_inner_shuffles_each_runs():
    class TwoSets(IterableDataset):
        def __iter__(self):
            for shards in (range(5), range(5, 10)):
                mine = IterableWrapper(shards).shuffle().sharding_filter()
                yield from mine.flatmap(
                    lambda n: IterableWrapper(EVERY[4 * n : 4 * n + 4]).shuffle()
                )

    torch.manual_seed(0)
    assert_whole_and_fresh(epochs(DataLoader(TwoSets(), None, num_workers=2), 5))


def test_a_second_loader_goes_on_from_the_first_ones_last_epoch():
    pipe, got = build(5), []
    for _ in range(2):
        got += epochs(DataLoader(pipe, None, num_workers=2, persistent_workers=True))
    assert got == epochs(build(5), 6)


def test_torch_may_be_imported_second(python):
    python("""
        import sys
        from datapipes import IterableWrapper
        assert not {"torch", "numpy", "pyarrow"} & set(sys.modules)
        pipe = IterableWrapper(range(6)).sharding_filter()
        from torch.utils.data import DataLoader
        assert list(DataLoader(pipe, None, num_workers=2)) == list(range(6))
    """)


def test_two_ranks_of_two_workers_under_torchrun(python, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    # The ranks meet in files, as torch's TCP store would listen on every interface.
    launcher += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
    launcher += [f"--rdzv-endpoint={tmp_path}/agents"]
    python(
        """
        import json, os, torch, export, instrument
        from datapipes import IterableWrapper
        prof = instrument.enable(directory="runs")
        rank = int(os.environ.pop("RANK"))  # so that pipespan has to ask the process group
        torch.distributed.init_process_group(
            "gloo", f"file://{os.getcwd()}/ranks", rank=rank, world_size=2
        )
        torch.manual_seed(rank)
        orders = []
        for persistent in (False, True):
            pipe = IterableWrapper(range(40)).shuffle().sharding_filter().named("shard")
            loader = torch.utils.data.DataLoader(
                pipe, None, num_workers=2, persistent_workers=persistent
            )
            orders += [list(loader) for _ in range(3)]
            del pipe, loader
        instrument.disable()
        export.to_parquet(prof, "parts/")
        with open(f"{rank}.json", "w") as file:
            json.dump(orders, file)
        torch.distributed.destroy_process_group()
        """,
        launcher=launcher,
        env={
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        },
    )
    orders = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    both = [first + second for first, second in zip(*orders, strict=True)]
    assert_whole_and_fresh(both[:3])
    assert_whole_and_fresh(both[3:])

    assert len(os.listdir(tmp_path / "parts")) == 6
    for merged in (instrument.load(tmp_path / "runs"), export.read_parquet(tmp_path / "parts")):
        spans = [row for row in rows(merged, outcome="ok") if row["name"].startswith("shard")]
        assert len(spans) == sum(s.items for s in merged.stages() if "shard" in s.name) == 240
        assert {(row["rank"], row["worker"]) for row in spans} == {(0, 0), (0, 1), (1, 0), (1, 1)}
        ids = [{row["stage_id"] for row in spans if row["rank"] == rank} for rank in range(2)]
        assert ids[0] == ids[1]
