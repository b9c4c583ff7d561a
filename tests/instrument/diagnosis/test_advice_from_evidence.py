"""Remedies for made-up DataLoaders, with what was seen of their datasets and their machine."""

import pytest
from made_up import MS, diagnose, loader, over_time, plus, process, report, serial, work
from pytest import approx

from instrument.reading.evidence import Fetched, Speeds
from instrument.reading.tallies import Tallies, Tally

MB = 1 << 20


def seen(sites, *, cores=4, of=("DataLoader start",), **evidence):
    """Evidence is a note or numbers. A name that ends in `_` is an obstacle's."""
    kept = {
        f"obstacle:{name[:-1]}" if name.endswith("_") else name: (
            Tally(value, [1]) if isinstance(value, str) else Tally("", list(value))
        )
        for name, value in evidence.items()
    }
    return process(sites, cores=cores, tallies=Tallies(dict.fromkeys(of, kept)))


def with_batches(sites, **contents):
    plus(sites[0], weighed=1, **contents)
    return sites


def test_workers_are_priced_by_this_machine_and_the_batches():
    def remedy(tensors, handover_ns):
        sites = with_batches(loader(3, cpu=6, steps=2000), tensors=tensors)
        return diagnose(seen(sites, speeds=Speeds(handover_ns=handover_ns))).remedy

    assert remedy(1, 100_000).speedup > remedy(5, 100_000).speedup > 1.5
    assert remedy(30, 100_000) is None and remedy(5, 500_000) is None
    sites = with_batches(loader(3, cpu=6, steps=2000), tensors=30)
    assert "Workers would not pay: passing a batch on takes about 20 ms" in report(seen(sites))


def test_a_change_that_may_lose_is_not_offered():
    sites = with_batches(loader(3, cpu=6, steps=2000), tensors=7)
    found = diagnose(seen(sites))
    assert max(each.gain for each in found.advisor.tried) > 1.1 and found.remedy is None
    assert "No change is sure to gain: DataLoader(num_workers=" in report(seen(sites))


@pytest.mark.parametrize(
    ("evidence", "words"),
    [
        ({"steered_": "Photos.size"}, "the loop changes Photos.size during an epoch"),
        ({"position_": "Photos.at"}, "Photos.at moves on as the dataset is read"),
        ({"unsendable_": "a tensor on cuda"}, "a batch holds a tensor on cuda"),
        ({"daemon_": ""}, "a daemonic process cannot start workers"),
    ],
)
def test_workers_that_would_fail_or_change_the_samples_are_not_offered(evidence, words):
    run = seen(loader(5, cpu=40), **evidence)
    assert diagnose(run).remedy is None and f"No setting is safe, as {words}" in report(run)


@pytest.mark.parametrize(
    ("fields", "evidence", "words"),
    [
        ({}, {"handle_": "Photos.file"}, "once each worker opens Photos.file for itself"),
        ({}, {"generator_": "Photos.rng"}, "with a worker_init_fn that seeds Photos.rng"),
        ({"start_method": "spawn"}, {}, "__main__ guard"),
        ({"iterable": True}, {"epochs_": "Photos.epoch"}, "not the dataset that changes"),
        ({}, {"limits": (64 * MB, 0)}, "free and not 67.1 MB"),
        ({}, {"limits": (0, 130)}, "once ulimit -n is"),
    ],
)
def test_workers_that_need_a_change_first_have_no_keywords(fields, evidence, words):
    sites = with_batches(loader(50, cpu=900, **fields), tensors=1, tensor_bytes=37 * MB)
    remedy = diagnose(seen(sites, **evidence)).remedy
    assert (remedy.action, remedy.options) == ("prepare_for_workers", {}) and words in remedy.text


def test_workers_are_fitted_into_the_shared_memory_that_there_is():
    sites = with_batches(loader(50, cpu=900), tensors=1, tensor_bytes=10 * MB)
    assert diagnose(seen(sites, limits=(200 * MB, 0))).remedy.options == {"num_workers": 4}
    tight = diagnose(seen(sites, limits=(80 * MB, 0))).remedy
    assert tight.options == {"num_workers": 4, "prefetch_factor": 1}


def test_a_dataset_that_changes_between_epochs_gets_no_workers_that_stay():
    sites = loader(2, cpu=8, steps=50, passes=20)
    assert diagnose(seen(sites)).remedy.options["persistent_workers"]
    assert "persistent_workers" not in diagnose(seen(sites, epochs_="Photos.epoch")).remedy.options
    sites = loader(5, blocked=10, workers=2, boot=900, passes=3, steps=20)
    text = report(seen(sites, epochs_="Photos.epoch", worker_init_fn_=""))
    assert "workers that stay would miss what Photos.epoch changes" in text and "Try" not in text


def test_doing_without_workers_takes_back_the_keywords_that_need_them():
    sites = loader(5, cpu=1, workers=2, receive=20, persistent=True)
    assert diagnose(seen(sites, timeout_="", prefetch_factor_="")).remedy.options == {
        "num_workers": 0,
        "persistent_workers": False,
        "prefetch_factor": None,
        "timeout": 0,
    }
    assert diagnose(seen(sites, worker_init_fn_="")).remedy is None


@pytest.mark.parametrize("evidence", [{"shards": False}, {"shards": True}])
def test_another_number_of_workers_may_change_a_streams_samples(evidence):
    sites = loader(5, cpu=40, workers=2, iterable=True, **evidence)
    remedy = diagnose(seen(sites, drop_last_="")).remedy
    assert (remedy.action, remedy.options) == ("shard_for_workers", {})


def test_batches_that_are_taken_at_once_get_a_deeper_queue_in_the_trainers_terms():
    sites = loader(20, blocked=20, workers=2)
    plus(sites[0], **dict.fromkeys(("wait_ns", "queue_wait_ns", "self_ns", "blocked_ns"), 750 * MS))
    remedy = diagnose(seen(sites, burst=[16], setting="/transformers/trainer.py")).remedy
    assert (remedy.options, remedy.speedup) == ({"prefetch_factor": 8}, approx(1.375, rel=0.02))
    assert remedy.text == "Try TrainingArguments(dataloader_prefetch_factor=8)"


def test_advice_names_where_the_program_sets_its_workers():
    remedy = diagnose(seen(loader(5, cpu=40), setting="args.workers")).remedy
    assert remedy.text == "Try DataLoader(num_workers=4), by args.workers"
    sites = loader(2, cpu=8, steps=50, passes=20)
    assert diagnose(seen(sites, setting="/transformers/pipelines/")).remedy.options.keys() == {
        "num_workers"
    }


def two_loaders(*, shared, **validation):
    sites = loader(5, cpu=10, steps=300) + loader(name="check", dataset="Held", **validation)
    run = seen(sites, of=["DataLoader start", "check start"][: 1 + shared], setting="args.workers")
    return run


def test_a_loop_that_is_a_small_part_of_the_run_gets_its_remedy_too():
    found = diagnose(two_loaders(shared=False, own=1, blocked=30, steps=10)).loops
    [remedy] = [each.remedy for each in found if each.name == "check"]
    assert remedy.options["num_workers"] > 1 and remedy.loop_speedup > 1.5


def test_loaders_that_share_a_setting_are_judged_together():
    brief = {"own": 1, "cpu": 0.1, "steps": 5, "passes": 200}

    def remedy(shared):
        return next(
            e for e in diagnose(two_loaders(shared=shared, **brief)).loops if e.starved
        ).remedy

    assert remedy(False).action == "loader_workers" and remedy(True) is None


def test_a_stage_that_is_slow_for_part_of_the_run_gets_workers_for_that_part():
    def windows(*times):
        return [loader(6, blocked=ms, workers=2, steps=40) for ms in times]

    remedy = diagnose(over_time(windows(1, 1, 1, 1, 1, 1, 32, 32))).remedy
    assert remedy.options["num_workers"] >= 4 and remedy.speedup == approx(68 / 48, rel=0.12)


def test_each_worker_would_fill_a_cache_of_its_own():
    def speedup(**evidence):
        epochs = ([loader(3, cpu=ms, steps=200)] for ms in (19, 10, 10, 10))
        run = over_time(*epochs, tallies=seen([], **evidence).tallies, cores=2)
        return diagnose(run).remedy.speedup

    assert speedup(cache_="Photos.made") < 0.95 * speedup()


@pytest.mark.parametrize(
    ("own_cpu", "evidence", "words"),
    [
        (0, {}, "Try making its items ahead on a thread"),
        (0, {"buffer_": ""}, "once it yields copies"),
        (0, {"steered_": ""}, "No setting is safe, as the loop sends it values"),
        (15, {}, "It and the loop both compute"),
    ],
)
def test_a_generator_is_read_ahead_where_that_is_safe(own_cpu, evidence, words):
    plain = {"function": None, "chained": False, "is_pipe": False, "role": "iterator"}
    [root] = serial(15, cpu=12, **plain)
    plus(root, loop_blocked_ns=-own_cpu * 100 * MS)
    assert words in report(seen([root], of=["decode"], **evidence))


def cures(sites, **fetched):
    fetched = Fetched(**{"fetches": 2, "samples": 16, "fetch_ns": 80 * MS} | fetched)
    return {each.action: each for each in diagnose(seen(sites, cores=1, fetched=fetched)).remedies}


def test_lists_that_become_arrays_again():
    def sites(source, **batch):
        made = with_batches(loader(5, cpu=20), **batch)
        made[1].definition.source = source
        made[0].definition.inputs.append("Collate(join)")
        plus(made[0], wait_ns=2000 * MS)
        return [*made, work("Collate(join)", 20)]

    arrow, tensors = "/lib/datasets/arrow_dataset.py:9", {"tensors": 1, "tensor_bytes": 10**6}
    [cure] = cures(sites(arrow, **tensors), numbers=16 * 8400).values()
    assert 'with_format("numpy")' in cure.text and cure.low > 2.5 and cure.options == {}
    assert not cures(sites(arrow, **tensors), numbers=16 * 100)
    assert not cures(sites(arrow, objects=10**5), numbers=16 * 8400)  # they stay lists
    assert not cures(sites("/code/data.py:7", **tensors), numbers=16 * 8400)  # as from a tokenizer


@pytest.mark.parametrize(
    ("fetched", "action", "words"),
    [
        ({"decoded_pixels": 36, "kept_pixels": 1, "decoding_ns": 60 * MS}, "smaller_images", "36"),
        ({"decoded_pixels": 3, "kept_pixels": 1, "decoding_ns": 60 * MS}, None, ""),
        ({"read_bytes": 160 * MB, "sample_bytes": MB}, "read_less", "reads 10"),
        ({"dropped_bytes": 160 * MB, "sample_bytes": MB}, "read_less", "decodes 10"),
        ({"read_bytes": 160 * MB, "sample_bytes": 40 * MB}, None, ""),
        ({"read_bytes": MB, "sample_bytes": 16}, None, ""),
    ],
)
def test_work_that_is_thrown_away(fetched, action, words):
    found = cures(loader(5, cpu=40), **fetched)
    assert list(found) == [action] * bool(action) and all(words in e.text for e in found.values())


def test_views_that_send_their_whole_storage_are_cloned_before_any_setting():
    sites = with_batches(loader(5, cpu=60, workers=4, receive=60), tensors=2, tensor_bytes=MB)
    remedies = diagnose(seen(sites, storage=[1, 76 * MB])).remedies
    assert (remedies[0].action, remedies[0].amount) == ("clone_views", 76)
    assert not diagnose(seen(sites, storage=[1, MB])).remedies


def test_a_setting_comes_before_a_cure_that_may_gain_less():
    images = Fetched(2, 16, 80 * MS, decoded_pixels=9, kept_pixels=1, decoding_ns=30 * MS)
    found = diagnose(seen(loader(5, cpu=40), fetched=images))
    assert [each.action for each in found.remedies] == ["loader_workers", "smaller_images"]
