import pickle

import pytest
import webdataset as wds
from loading import (
    STRAGGLER,
    Add,
    Compose,
    assert_booked,
    assert_stalled,
    counts,
    inputs,
    keys,
    profiled,
    slow,
    stall,
)
from torch.utils.data import DataLoader

import instrument

pytestmark = pytest.mark.usefixtures("no_profiling_warning")


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    paths = [str(tmp_path_factory.mktemp("shards") / "shard.tar") for _ in range(2)]
    for shard, path in enumerate(paths):
        with open(path, "wb") as file, wds.TarWriter(file) as writer:
            for number in range(24 * shard, 24 * shard + 24):
                writer.write({"__key__": f"sample{number}", "cls": number})
    return paths


def labels(shards):
    return wds.WebDataset(shards, shardshuffle=False).decode().to_tuple("cls")


def test_each_step_is_a_stage_in_a_chain(shards):
    dataset = labels(shards).map_tuple(stall).batched(4)
    prof, batches = profiled(dataset)
    assert [n for (batch,) in batches for n in batch] == list(range(48))
    names = list(counts(prof))
    assert names[0] == "WebDataset" and names[1] == "SimpleShardList"
    assert names[-4:] == [
        "map(Decoder)",
        "to_tuple",
        "map_tuple(stall)",
        "batched",
    ]
    assert [inputs(prof)[name] for name in [*names[2:], names[0]]] == [[n] for n in names[1:]]
    assert keys(prof, "to_tuple") == [f"sample{number}" for number in range(48)]
    assert_stalled(prof, "map_tuple(stall)", f"sample{STRAGGLER}")


@pytest.mark.parametrize(("workers", "start"), [(0, None), (2, "fork"), (2, "spawn")])
def test_a_slow_transform_in_a_worker_is_named(shards, workers, start):
    dataset = labels(shards).map_tuple(Compose([Add(1), slow]))
    prof, _ = profiled(DataLoader(dataset, 4, num_workers=workers, multiprocessing_context=start))
    assert [counts(prof)[name] for name in ("WebDataset", "to_tuple", "slow")] == [48] * 3
    assert not any("#" in name for name in counts(prof))
    assert sorted(keys(prof, "slow")) == sorted(f"sample{number}" for number in range(48))
    assert_booked(prof, "slow", slow)


def test_a_webloader_is_followed_into_its_workers(shards):
    batches = labels(shards).map(slow).batched(4)
    loader = wds.WebLoader(batches, batch_size=None, num_workers=2, persistent_workers=True)
    prof, items = profiled(loader.unbatched(), epochs=2)
    assert len(items) == 48
    assert inputs(prof)["unbatched"] == ["DataLoader"]
    assert counts(prof)["map(slow)"] == 96
    assert_booked(prof, "map(slow)", slow)


def test_steps_of_any_kind_and_repeated_epochs():
    def doubled(samples):
        yield from (2 * sample for sample in samples)

    pipeline = wds.DataPipeline(lambda: [2, 1], sorted, doubled).with_epoch(5)
    prof, items = profiled(pipeline)
    assert items == list(pipeline) == [2, 4, 2, 4, 2]
    assert counts(prof) == {"DataPipeline": 5, "doubled": 5}


def test_nothing_changes_and_nothing_stays(shards):
    dataset = wds.DataPipeline(
        wds.SimpleShardList(shards), wds.tarfile_to_samples(), wds.detshuffle(9, 9, seed=1)
    )
    twin = pickle.loads(pickle.dumps(dataset))
    before = dict(vars(wds.DataPipeline))
    with instrument.profile():
        iterator = iter(dataset)
        samples = [next(iterator)]
    assert [*samples, *iterator] == list(twin)
    assert dict(vars(wds.DataPipeline)) == before
    assert b"instrument" not in pickle.dumps(dataset)
