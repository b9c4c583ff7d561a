import multiprocessing
import threading
import time

import pytest
import torch
from booking import least_ns, sums_of
from loading import (
    STRAGGLER,
    Add,
    Compose,
    Labelled,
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
    spans,
    stall,
)
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import export
import instrument
from datapipes import IterableWrapper
from datapipes.map import SequenceWrapper

pytestmark = pytest.mark.usefixtures("no_profiling_warning")
COLLATE = "Collate(default_collate)"


def waits(prof):
    return [event for event in spans(prof, "DataLoader") if event.worker is None]


def samples_behind(prof, wait):
    (fetch,) = [event for event in prof.function_events if event.id == wait.link_id]
    return [int(child.sample_key) for child in fetch.cpu_children if child.name == "Numbers"]


@pytest.mark.parametrize(("workers", "start"), [(0, None), (2, "fork"), (2, "spawn")])
def test_a_slow_transform_and_a_slow_sample_are_named(workers, start):
    dataset = Numbers(96, Compose([stall, Add(1), slow]))
    prof, batches = profiled(
        DataLoader(dataset, batch_size=4, num_workers=workers, multiprocessing_context=start)
    )
    assert batches == [list(range(n + 1, n + 5)) for n in range(0, 96, 4)]
    per_sample = dict.fromkeys(["Numbers", "Compose", "stall", "Add", "slow"], 96)
    assert counts(prof) == {"DataLoader": 24, COLLATE: 24, **per_sample}
    assert_booked(prof, "slow", slow)
    assert_stalled(prof, "stall", str(STRAGGLER))
    assert {event.worker for event in spans(prof, "slow")} == ({0, 1} if workers else {None})
    assert set(inputs(prof)["DataLoader"]) == {"Numbers", COLLATE}
    assert inputs(prof)["Compose"] == ["stall", "Add", "slow"]


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)
def test_stages_keep_their_rows_across_epochs(options):
    loader = DataLoader(Numbers(8, Compose([Add(1), Add(2)])), batch_size=2, **options)
    with instrument.profile() as prof:
        kept = [iter(loader) if not options else None]
        for _ in range(3):
            kept.append(iter(loader))
            list(kept[-1])
    per_sample = dict.fromkeys(["Numbers", "Compose", "Add", "Add#2"], 24)
    assert counts(prof) == {"DataLoader": 12, COLLATE: 12, **per_sample}
    assert prof.diagnose().epochs == 3


UNORDERED = pytest.mark.skipif(torch.__version__ < "2.6", reason="in_order came with torch 2.6")


@pytest.mark.parametrize("in_order", [True, pytest.param(False, marks=UNORDERED)])
def test_each_wait_links_to_the_fetch_of_its_batch(in_order):
    options = {} if in_order else {"in_order": False}
    overtaken, batches = multiprocessing.Event(), []

    def hold_back(index):
        if index == 19 and in_order:
            overtaken.set()
        assert index != STRAGGLER or overtaken.wait(60)
        return index

    dataset = Numbers(32, hold_back)
    loader = DataLoader(dataset, 4, num_workers=2, persistent_workers=True, **options)
    with instrument.profile() as prof:
        for batch in (batch for _ in range(2) for batch in loader):
            batches.append(batch.tolist())
            if batch[0] > STRAGGLER:
                overtaken.set()
    assert (batches[:8] == sorted(batches[:8])) == in_order
    assert [samples_behind(prof, wait) for wait in waits(prof)] == batches
    assert len({wait.link_id for wait in waits(prof)}) == 16


@UNORDERED
def test_out_of_order_links_hold_when_a_worker_finishes_early():
    loader = DataLoader(Uneven(), batch_size=None, num_workers=2, in_order=False)
    prof, items = profiled(loader)
    by_id = {event.id: event for event in prof.function_events}
    made = [by_id[wait.link_id].cpu_children[0].sample_key for wait in waits(prof)]
    assert made == items and len(items) == 9
    assert min(row["occupancy"] or 0 for row in export.to_arrow(prof).to_pylist()) == 0


class Uneven(IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info().id
        for number in range(8 if worker else 1):
            instrument.set_key(key := f"{worker}-{number}")
            yield slow(key)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_persistent_workers_follow_enable_and_disable(start):
    loader = DataLoader(
        Numbers(8, Compose([quick])),
        batch_size=2,
        num_workers=1,
        persistent_workers=True,
        multiprocessing_context=start,
    )
    plain = [batch.tolist() for batch in loader]
    for _ in range(2):
        prof, batches = profiled(loader)
        assert batches == plain == [batch.tolist() for batch in loader]
        assert counts(prof) == {"DataLoader": 4, COLLATE: 4, "Numbers": 8, "Compose": 8, "quick": 8}
        assert [samples_behind(prof, wait) for wait in waits(prof)] == plain


@pytest.mark.parametrize("workers", [0, 2])
def test_without_batches_each_sample_is_a_step(workers):
    prof, items = profiled(DataLoader(Numbers(6), batch_size=None, num_workers=workers))
    assert items == list(range(6))
    assert counts(prof) == {"DataLoader": 6, "Numbers": 6, "Collate(default_convert)": 6}
    assert sorted(keys(prof, "Numbers")) == list("012345")


def fail_at_five(index):
    if index == 5:
        raise KeyError(index)
    return index


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_is_recorded_and_the_epoch_goes_on(workers):
    def outcomes():
        iterator, seen = iter(DataLoader(Numbers(8, fail_at_five), 2, num_workers=workers)), []
        for _ in range(4):
            try:
                seen.append(next(iterator).tolist())
            except KeyError as error:
                seen.append((str(error).splitlines()[-1], getattr(error, "__notes__", None)))
        assert not list(iterator)
        return seen

    plain = outcomes()
    with instrument.profile() as prof:
        assert outcomes() == plain
    errors = {stage.name for stage in prof.stages() if stage.errors == 1}
    assert errors == {"DataLoader", "Numbers", "fail_at_five"}
    failed = [e for e in prof.function_events if e.name == "Numbers" and e.outcome == "error"]
    assert [(event.error, event.sample_key) for event in failed] == [("KeyError", "5")]


@pytest.mark.parametrize("kind", [Numbers, Stream])
def test_a_profile_can_begin_and_end_mid_epoch(kind):
    iterator = iter(DataLoader(kind(12, quick), batch_size=2))
    batches = [next(iterator)]
    with instrument.profile() as prof:
        batches += [next(iterator), next(iterator)]
    assert torch.cat([*batches, *iterator]).tolist() == list(range(12))
    assert counts(prof) == {"DataLoader": 2, COLLATE: 2, kind.__name__: 4, "quick": 4}
    assert [wait.item for wait in waits(prof)] == [1, 2]


def test_workers_join_a_profile_mid_epoch():
    iterator = iter(DataLoader(Numbers(64, slow), batch_size=4, num_workers=2))
    batches = [next(iterator)]
    with instrument.profile() as prof:
        batches += iterator
    assert torch.cat(batches).tolist() == list(range(64))
    assert [wait.item for wait in waits(prof)] == list(range(1, 16))
    # The first five batches had been ordered before.
    assert set(map(str, range(20, 64))) <= set(keys(prof, "slow"))
    assert_booked(prof, "slow", slow)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_iterable_dataset_is_a_stage(workers):
    prof, batches = profiled(DataLoader(Stream(48, slow), batch_size=4, num_workers=workers))
    assert sorted(n for batch in batches for n in batch) == list(range(48))
    assert counts(prof) == {"DataLoader": 12, COLLATE: 12, "Stream": 48, "slow": 48}
    assert_booked(prof, "slow", slow)


def slow_collate(samples):
    return slow(samples)


def test_a_slow_collate_function_is_named():
    prof, _ = profiled(DataLoader(Numbers(32), 2, num_workers=2, collate_fn=slow_collate))
    assert_booked(prof, "Collate(slow_collate)", slow_collate)


def test_the_loops_own_time_is_no_wait():
    with instrument.profile() as prof:
        for _ in DataLoader(Numbers(20), num_workers=1):
            time.sleep(0.01)
    sums = sums_of(prof, "DataLoader")
    assert sums.loop_ns >= 20 * least_ns(0.01)
    assert sums.wait_ns == sum(wait.duration_ns for wait in waits(prof)[1:])


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("source", [IterableWrapper, SequenceWrapper])
def test_our_own_pipes_are_not_doubled(source, workers):
    prof, _ = profiled(DataLoader(source(range(6)).map(quick), batch_size=2, num_workers=workers))
    assert sorted(counts(prof).values()) == [3, 3, 6, 6]


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_a_stateful_loader_is_recorded_and_resumes_as_it_would(workers, persistent):
    def build():
        options = {"num_workers": workers, "persistent_workers": persistent}
        return StatefulDataLoader(Numbers(8), batch_size=2, **options)

    prof, _ = profiled(build(), epochs=2)
    assert counts(prof) == {"DataLoader": 8, "Numbers": 16, "Collate(default_collate)": 8}
    assert [each.steps for each in prof.diagnose().passes] == [4, 4]
    broken, resumed = build(), build()
    with instrument.profile():
        next(iter(broken))
        resumed.load_state_dict(broken.state_dict())
    assert profiled(resumed)[1] == [[2, 3], [4, 5], [6, 7]]


@pytest.mark.parametrize(
    ("start", "persistent"), [("fork", False), ("fork", True), ("spawn", True)]
)
def test_each_pass_has_its_consumers_tags_and_guard(start, persistent):
    loader = DataLoader(
        Labelled(),
        None,
        num_workers=1,
        persistent_workers=persistent,
        multiprocessing_context=start,
    )
    with instrument.tags(epoch=0, split="train"):
        assert next(iter(loader)) == {"epoch": 0, "split": "train", "shard": 7}
    with instrument.profile() as prof:
        with instrument.tags(epoch=1):  # the pass before was left inside its own block
            assert list(loader) == [{"epoch": 1, "shard": 7}] * 8
        with instrument.recording(False):
            assert list(loader) == [{"shard": 7}] * 8
        assert list(loader) == [{"shard": 7}] * 8
    recorded = [(event.tags or {}).get("epoch") for event in spans(prof, "Labelled")]
    assert recorded[-16:] == [1] * 8 + [None] * 8 and set(recorded[:-16]) <= {0}


def test_a_worker_keeps_what_is_its_own_as_its_consumer_changes():
    class Lasting(IterableDataset):
        """One stream for all passes, whose blocks outlast them."""

        stream = None

        def __iter__(self):
            self.stream = self.stream or self.endless()
            return (next(self.stream) for _ in range(2))

        def endless(self):
            while True:
                with instrument.tags(split="own"), instrument.recording(instrument.is_enabled()):
                    yield from (instrument.current_tags() for _ in range(3))

    loader = DataLoader(Lasting(), None, num_workers=1, persistent_workers=True, collate_fn=quick)
    with instrument.tags(size=(2, 2), split="parent"), instrument.profile() as prof:
        for epoch in range(4):
            with instrument.tags(epoch=epoch), instrument.recording(epoch > 0):
                assert list(loader) == [{"size": (2, 2), "split": "own", "epoch": epoch}] * 2
    assert counts(prof)["Lasting"] == 6


def test_a_sampler_may_run_a_loader_of_its_own():
    class Scored:
        def __iter__(self):
            return iter(list(DataLoader([[0], [1]], None, num_workers=1)))

    prof, batches = profiled(DataLoader(Numbers(2), batch_sampler=Scored(), num_workers=1))
    assert batches == [[0], [1]] and counts(prof)["Numbers"] == 2


def test_loaders_that_start_at_once_keep_their_own_workers():
    both = threading.Barrier(2, timeout=20)
    turn = threading.Lock()

    class Meeting(DataLoader):
        def _get_iterator(self):
            both.wait()
            with turn:
                return super()._get_iterator()

    def run(split):
        with instrument.tags(split=split):
            seen[split] = {tags["split"] for tags in Meeting(Labelled(), None, num_workers=1)}

    seen = {}
    threads = [threading.Thread(target=run, args=(split,)) for split in "ab"]
    with instrument.profile() as prof:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert seen == {"a": {"a"}, "b": {"b"}}
    ids = {event.id for event in prof.function_events}
    links = [event.link_id for event in prof.function_events if event.link_id]
    assert len(set(links)) == 16 and set(links) <= ids


def test_a_profile_does_not_keep_an_abandoned_pass_open():
    open_passes = multiprocessing.Value("i", 0)

    class Counting(IterableDataset):
        def __iter__(self):
            open_passes.value += 1
            try:
                while True:
                    yield open_passes.value
            finally:
                open_passes.value -= 1

    loader = DataLoader(Counting(), None, num_workers=1, persistent_workers=True)
    with instrument.profile():
        assert [next(iter(loader)), next(iter(loader))] == [1, 1]
    assert next(iter(loader)) == 1
