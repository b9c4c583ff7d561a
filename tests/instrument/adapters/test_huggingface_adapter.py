import pickle

import datasets
import pytest
from loading import (
    STRAGGLER,
    Add,
    Compose,
    assert_booked,
    assert_stalled,
    counts,
    inputs,
    profiled,
    quick,
    slow,
    stall,
)
from torch.utils.data import DataLoader

import instrument

pytestmark = pytest.mark.usefixtures("no_profiling_warning")
AUGMENT = Compose([Add(1), slow])


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def generate(shards, step):
    for shard in shards:
        for number in range(12 * shard, 12 * shard + 12):
            yield {"n": step(number)}


def stream(step=quick):
    options = {"shards": [0, 1, 2, 3], "step": step}
    return datasets.IterableDataset.from_generator(generate, gen_kwargs=options)


def table(size=48):
    return datasets.Dataset.from_dict({"n": range(size)})


def stall_example(example):
    return {"n": stall(example["n"])}


def is_even(example):
    return example["n"] % 2 == 0


def test_each_step_is_a_stage_with_one_row_across_epochs():
    dataset = stream().filter(is_even).map(slow)
    with instrument.profile() as prof:
        for epoch in range(2):
            dataset.set_epoch(epoch)
            assert sorted(example["n"] for example in dataset) == list(range(0, 48, 2))
    assert counts(prof) == {
        "IterableDataset": 48,
        "Examples(generate)": 96,
        "Filtered(is_even)": 48,
        "Mapped(slow)": 48,
    }
    assert inputs(prof)["IterableDataset"] == ["Mapped(slow)"]
    assert_booked(prof, "Mapped(slow)", slow)


def is_not_first(example):
    return example["n"] > 0


@pytest.mark.parametrize("source", [stream, lambda: table().to_iterable_dataset(num_shards=4)])
def test_a_slow_example_is_named_by_its_row(source):
    prof, _ = profiled(source().filter(is_not_first).map(stall_example))
    assert_stalled(prof, "Mapped(stall_example)", f"row:{STRAGGLER}")


@pytest.mark.parametrize(("workers", "start"), [(0, None), (2, "fork"), (2, "spawn")])
def test_a_slow_function_in_a_worker_is_named(workers, start):
    dataset = table().to_iterable_dataset(num_shards=4).map(slow)
    prof, _ = profiled(DataLoader(dataset, 4, num_workers=workers, multiprocessing_context=start))
    assert counts(prof)["IterableDataset"] == counts(prof)["Mapped(slow)"] == 48
    assert not any(name.startswith("IterableDataset#") for name in counts(prof))
    assert_booked(prof, "Mapped(slow)", slow)


def test_shards_that_a_shuffle_reads_on_threads_share_their_stages():
    prof, examples = profiled(stream(slow).shuffle(seed=0, buffer_size=2))
    assert examples == list(stream().shuffle(seed=0, buffer_size=2))
    (source,) = (name for name in counts(prof) if name.endswith("Examples(generate)"))
    assert counts(prof)[source] == 48
    assert [loop.name for loop in prof.diagnose().loops] == ["IterableDataset"]
    assert_booked(prof, source, generate)


def test_interleaving_leaves_a_slow_source_its_time():
    mixed = datasets.interleave_datasets([stream().map(quick), stream().map(slow)])
    prof, examples = profiled(mixed)
    assert len(examples) >= 95
    assert [loop.name for loop in prof.diagnose().loops] == ["IterableDataset"]
    assert_booked(prof, "Mapped(slow)", slow)


def test_arrow_batches_are_timed_once():
    def note(batch):
        calls.append(batch)
        return batch

    calls, dataset = [], table(8).to_iterable_dataset().with_format("arrow")
    dataset = dataset.map(note, batched=True, batch_size=2)
    with instrument.profile() as prof:
        assert [len(batch) for batch in dataset.iter(4)] == [4, 4]
    assert len(calls) >= 4  # release 3.6 maps the first batch twice
    assert (counts(prof)["IterableDataset"], counts(prof)["Mapped(note)"]) == (2, len(calls))


def test_state_and_pickles_are_the_same_and_nothing_stays():
    dataset = stream().map(quick)

    def begin():
        iterator = iter(dataset)
        return iterator, (next(iterator), dataset.state_dict(), pickle.dumps(dataset))

    mapped = datasets.iterable_dataset.MappedExamplesIterable
    (plain, seen), before = begin(), dict(vars(mapped))
    rest = list(plain)
    with instrument.profile():
        iterator, seen_inside = begin()
    assert seen_inside == seen
    assert list(iterator) == rest
    assert dict(vars(mapped)) == before


def augment(batch):
    return {"n": [AUGMENT(number) for number in batch["n"]]}


def stall_batch(batch):
    return {"n": list(map(stall, batch["n"]))}


@pytest.mark.parametrize("workers", [0, 2])
def test_a_map_style_datasets_transform_is_named(workers):
    dataset = table().with_transform(augment)
    prof, batches = profiled(DataLoader(dataset, 4, num_workers=workers))
    assert batches[0]["n"].tolist() == [1, 2, 3, 4]
    assert [counts(prof)[name] for name in ("Dataset", "augment", "slow")] == [12, 12, 48]
    assert_booked(prof, "slow", slow)
    assert dataset.format["format_kwargs"]["transform"] is augment


def test_a_slow_batch_of_a_map_style_dataset_is_named_by_its_indices():
    prof, _ = profiled(DataLoader(table().with_transform(stall_batch), 2))
    assert_stalled(prof, "stall_batch", f"{STRAGGLER - 1},{STRAGGLER}")
