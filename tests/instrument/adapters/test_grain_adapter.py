import gc
import json
import threading
import time
import weakref

import cloudpickle
import grain
import pytest
import torch
from booking import assert_counted_once, assert_sleeps, places_of, site_of
from grain.experimental import InterleaveIterDataset, ThreadPrefetchIterDataset

import instrument
from instrument.base import warning
from instrument.diagnosis import lanes

SLOW_S = 0.005
INLINE, THREADS = grain.ReadOptions(0, 0), grain.ReadOptions(2, 4)
quiet = pytest.mark.usefixtures("no_profiling_warning")


def slow(sample):
    time.sleep(SLOW_S)
    return sample


def jitter(sample, rng):
    return sample + 1000 * int(rng.integers(100))


class Numbers:
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index

    def __repr__(self):
        return "Numbers"


class Even(grain.transforms.Filter):
    def filter(self, sample):
        return sample % 2 == 0


class Blur(grain.transforms.RandomMap):
    def random_map(self, sample, rng):
        return jitter(slow(sample), rng)


class Twice(grain.experimental.FlatMapTransform):
    max_fan_out = 2

    def flat_map(self, sample):
        return [sample, sample]


def numbers(size=24):
    return grain.MapDataset.source(Numbers(size))


def loader(*operations):
    sampler = grain.samplers.IndexSampler(24, shuffle=True, num_epochs=1, seed=1)
    return grain.DataLoader(
        data_source=Numbers(24), sampler=sampler, operations=operations, read_options=THREADS
    )


def plain(items):
    return [item.tolist() if hasattr(item, "tolist") else item for item in items]


def profiled(dataset):
    with instrument.profile() as prof:
        items = plain(dataset)
    return prof, items


def counts(prof):
    return {stage.name: stage.items for stage in prof.stages()}


def loops(prof):
    return [loop.name for loop in prof.diagnose().loops]


@pytest.fixture
def gil_waits_stay(monkeypatch):
    """The model hands them to the stages that compute, and on a busy host some sleep with them."""
    monkeypatch.setattr(lanes, "blame_the_gils_holders", lambda consumer, pool: None)


def assert_booked(prof, name, function, queue, workers):
    loop, code = prof.diagnose(), function.__code__
    assert site_of(prof, name).definition.source == f"{code.co_filename}:{code.co_firstlineno}"
    assert_sleeps(loop, name, SLOW_S)
    assert_counted_once(prof)
    ((lane, _),) = places_of(loop, name)
    assert (lane.queue, lane.workers) == (queue and site_of(prof, queue).key, workers)
    assert len(loop.loops) == 1


PIPELINES = {
    "map": lambda: numbers().seed(1).shuffle().random_map(jitter).repeat(2).batch(2),
    "mix": lambda: grain.MapDataset.mix([numbers(), numbers().filter(Even())])[2:],
    "iter": lambda: grain.IterDataset.mix(
        [numbers().to_iter_dataset(each).random_map(jitter, seed=2) for each in (INLINE, THREADS)]
    ),
    "thread": lambda: ThreadPrefetchIterDataset(
        numbers().to_iter_dataset(THREADS).apply(Twice()).batch(3), prefetch_buffer_size=2
    ),
    "interleave": lambda: InterleaveIterDataset(
        [numbers(5), numbers(6).to_iter_dataset(INLINE), numbers(7)], cycle_length=2
    ),
    "loader": lambda: loader(Even(), Blur(), grain.transforms.Batch(2)),
    "flat loader": lambda: loader(Twice()),
}


@quiet
@pytest.mark.parametrize("build", PIPELINES.values(), ids=PIPELINES)
def test_items_and_states_are_the_same_and_resume(build):
    def run():
        iterator = iter(build())
        items = plain(next(iterator) for _ in range(3))
        return items, iterator.get_state(), plain(iterator)

    expected = _, state, rest = run()
    with instrument.profile():
        assert run() == expected
    with instrument.profile() as prof:
        resumed = iter(build())
        resumed.set_state(state)
        assert plain(resumed) == rest
    (name,) = loops(prof)
    assert counts(prof)[name] == len(rest)


@quiet
@pytest.mark.parametrize("options", [INLINE, THREADS], ids=["inline", "threads"])
def test_each_step_is_a_stage_with_the_key_of_its_sample(options, gil_waits_stay):
    dataset = numbers(8).shuffle(1).map(slow).repeat(2).to_iter_dataset(options)
    prof, batches = profiled(dataset.map_with_index(lambda _, sample: sample).batch(4))
    mapped = next(name for name in counts(prof) if name.startswith("map_with_index(<lambda> test_"))
    names = ["source(Numbers)", "shuffle", "map(slow)", "repeat", "to_iter_dataset", mapped]
    assert counts(prof) == {**dict.fromkeys(names, 16), "batch": 4}
    keys = [e.sample_key for e in prof.function_events if (e.name, e.outcome) == (mapped, "ok")]
    assert keys == [str(sample) for batch in batches for sample in batch]
    queue, workers = ("to_iter_dataset", 2) if options is THREADS else (None, 1)
    assert_booked(prof, "map(slow)", slow, queue, workers)


@quiet
def test_what_a_filter_drops_is_in_the_cost_of_a_step():
    prof, _ = profiled(numbers(40).map(slow).filter(Even()).to_iter_dataset(THREADS))
    ((_, cost),) = places_of(prof.diagnose(), "map(slow)")
    assert cost.items == pytest.approx(2, rel=0.1)


@quiet
def test_a_thread_prefetch_is_a_queue():
    dataset = numbers().to_iter_dataset(INLINE).map(slow)
    prof, _ = profiled(ThreadPrefetchIterDataset(dataset, prefetch_buffer_size=2))
    assert_booked(prof, "map(slow)", slow, "thread_prefetch", 1)
    events = [each for each in prof.function_events if each.outcome == "ok"]
    made = [(e.id, e.sample_key) for e in events if e.name == "map(slow)"]
    assert [(e.link_id, e.sample_key) for e in events if e.name == "thread_prefetch"] == made


@quiet
def test_interleaved_datasets_share_their_rows():
    shards = [numbers(6).to_iter_dataset(INLINE).map(slow) for _ in range(4)]
    prof, _ = profiled(InterleaveIterDataset(shards, cycle_length=2))
    assert counts(prof)["map(slow)"] == 24
    assert_booked(prof, "map(slow)", slow, "interleave", 2)


@quiet
def test_a_loaders_operations_go_by_their_classes(gil_waits_stay):
    prof, _ = profiled(loader(Even(), Blur(), Twice(), grain.transforms.Batch(4, batch_fn=list)))
    assert counts(prof) == {
        **dict.fromkeys(["source(Numbers)", "IndexSampler", "to_iter_dataset"], 24),
        "filter(Even)": 12,
        "random_map(Blur)": 12,
        "flat_map(Twice)": 24,
        "batch(list)": 6,
    }
    assert_booked(prof, "random_map(Blur)", Blur.random_map, None, 1)


@quiet
def test_epochs_share_their_rows_and_pipelines_do_not():
    source = numbers(8)
    first, second = source.map(abs), source.map(abs)
    with instrument.profile() as prof:
        kept = [iter(each) for each in (first, first, first, second)]
        assert [list(each) for each in kept] == [list(range(8))] * 4
        assert source[3] == 3  # no loop
    assert sorted(loop.epochs for loop in prof.diagnose().loops) == [1, 3]
    assert sorted(counts(prof).values()) == [8] * 3 + [24] * 3


@quiet
def test_an_iterator_is_seen_from_mid_epoch_by_one_profile_after_another():
    dataset = numbers(60).map(slow).to_iter_dataset(THREADS)
    iterator = iter(ThreadPrefetchIterDataset(dataset, prefetch_buffer_size=1))
    for start in (0, 30):
        assert next(iterator) == start
        prof, items = profiled(next(iterator) for _ in range(29))
        assert items == list(range(start + 1, start + 30))
        assert loops(prof) == ["thread_prefetch"]
        assert len(counts(prof)) == 4
        assert counts(prof)["map(slow)"] >= 20  # the others were ordered before the profile


@quiet
def test_a_profile_of_this_thread_follows_grains_threads():
    with instrument.profile(threads="current") as prof:
        list(PIPELINES["thread"]())
    assert counts(prof)["source(Numbers)"] == 24


@quiet
def test_a_dataset_is_timed_both_by_grain_and_under_torchs_loader():
    dataset = numbers(8).map(abs)
    with instrument.profile() as prof:
        for each in (dataset, torch.utils.data.DataLoader(dataset), dataset):
            assert len(list(each)) == 8
    assert (counts(prof)["map(abs)"], counts(prof)["MapMapDataset"]) == (16, 8)


@quiet
def test_an_error_reaches_the_loop_as_it_would():
    def raised():
        with pytest.raises(ZeroDivisionError) as caught:
            list(numbers().map((1).__floordiv__).to_iter_dataset(THREADS).batch(2))
        return str(caught.value), caught.value.__notes__

    expected = raised()
    with instrument.profile():
        assert raised() == expected


@quiet
def test_classes_pickle_and_end_up_without_us_and_iterators_are_freed():
    class Counting(grain.DatasetIterator):
        def __next__(self):
            return 7

        get_state = set_state = dict

    class Counter(grain.IterDataset):
        def __iter__(self):
            return Counting()

    gc.disable()
    try:
        with instrument.profile() as prof:
            assert [next(iter(Counter())) for _ in range(2)] == [7, 7]
            assert b"instrument.adapters.grain" not in cloudpickle.dumps(Counting)
            iterator = iter(numbers().to_iter_dataset(THREADS))
            next(iterator)
            iterator = weakref.ref(iterator)
            assert iterator() is None
    finally:
        gc.enable()
    assert counts(prof)["Counting"] == 2
    assert Counting.__next__.is_traceback_filtered
    assert Counting.__next__.__wrapped__.__code__.co_filename == __file__


@pytest.mark.parametrize("hook", ["_OutputIterDataset", "_index_mod_len"])
def test_without_a_hook_it_steps_aside_with_one_warning(hook, monkeypatch):
    from grain._src.python.dataset import dataset
    from grain._src.python.dataset.transformations import source

    monkeypatch.setattr(warning, "_given", set())
    before = dict(vars(grain.DatasetIterator))
    with pytest.warns(instrument.ProfilingWarning, match="leave out grain's") as given:
        with monkeypatch.context() as patch:
            if hook == "_OutputIterDataset":
                patch.delattr(dataset, hook)
            else:
                patch.setattr(source, "SourceMapDataset", threading.Event)
            prof = instrument.enable()
        assert dict(vars(grain.DatasetIterator)) == before
        assert list(numbers(3)) == [0, 1, 2]
        instrument.disable()
    assert (len(given), counts(prof)) == (1, {})


def test_a_projects_own_grain_module_is_left_alone(python, tmp_path):
    (tmp_path / "grain.py").write_text("")
    result = python("import instrument, grain; instrument.enable(); instrument.disable()")
    assert result.stderr == ""


def test_worker_processes_record_a_scripts_functions(python):
    result = python("""
        import json, os, sys, time
        sys.modules["jax"] = None  # grain does without it, and each worker starts sooner
        import grain, instrument

        def decode(sample):
            time.sleep(0.02)
            return sample + int(os.environ["OFFSET"])

        def prepare(worker, workers):
            os.environ["OFFSET"] = "100"

        if __name__ == "__main__":
            dataset = grain.MapDataset.range(60).to_iter_dataset().map(decode)
            dataset = dataset.mp_prefetch(grain.MultiprocessingOptions(2), prepare)
            with instrument.profile() as prof:
                iterator = iter(dataset)
                iterator.get_state()
                items = [next(iterator) for _ in range(40)]
                state = iterator.get_state()
                items += [next(iterator) for _ in range(2)]
                iterator.set_state(state)
                items += iterator
            loop = prof.diagnose()
            (lane,) = loop.judged.measured.flow.lane.feeders
            sites = loop.judged.scope.catalog.sites
            (site,) = [each for each in sites.values() if each.name == "map(decode)"]
            print(json.dumps({
                "items": items,
                "stages": sorted(stage.name for stage in prof.stages()),
                "loops": [each.name for each in loop.loops],
                "lane": [lane.workers, lane.processes, site.key in [c.site for c in lane.costs]],
                "source": os.path.basename(site.definition.source),
                "processes": len(site.by_process),
            }))
    """)
    assert json.loads(result.stdout) == {
        "items": [*range(100, 142), *range(140, 160)],
        "stages": ["map(decode)", "mp_prefetch", "range", "slice", "to_iter_dataset"],
        "loops": ["mp_prefetch"],
        "lane": [2, True, True],
        "source": "script.py:6",
        "processes": 2,
    }
    assert "ProfilingWarning" not in result.stderr
