"""`DataLoader(pin_memory=True)` has a stage for pinning, which the diagnosis can blame.

With no accelerator torch is told that there is one. The batches pin themselves, so none is used.
"""

import time
import traceback

import pytest
import torch
from booking import assert_sleeps, places_of
from loading import Numbers, Stream, assert_booked, counts, inputs, profiled, slow, spans
from torch.utils.data import DataLoader

import export
import instrument

pytestmark = pytest.mark.usefixtures("no_profiling_warning")


@pytest.fixture(autouse=True)
def accelerator(monkeypatch):
    if torch.cuda.is_available():
        return
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)  # older releases ask this one
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    if hasattr(torch, "accelerator"):
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
        monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
        monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)


class Samples:
    """No list, which older releases take apart without asking it to pin itself."""

    def __init__(self, samples):
        self.samples = samples


class Batch(Samples):
    def pin_memory(self):
        return ["pinned", *self.samples]


class SlowBatch(Samples):
    def pin_memory(self):
        time.sleep(0.02)
        return self


class BadBatch(Samples):
    def pin_memory(self):
        raise ValueError("no room")


def nested(samples):
    return {"parts": [Batch(samples), Batch(samples)]}


def pinning(dataset, collate_fn=Batch, **options):
    return DataLoader(dataset, batch_size=4, collate_fn=collate_fn, pin_memory=True, **options)


@pytest.mark.parametrize("dataset", [Numbers(32), Stream(32)], ids=["map-style", "iterable"])
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str
)
def test_each_batch_is_one_span(dataset, options):
    prof, batches = profiled(pinning(dataset, nested, **options), epochs=2)
    assert batches == list(pinning(dataset, nested, **options))
    assert batches[0]["parts"][1][0] == "pinned"
    assert [event.item for event in spans(prof, "pin_memory")] == [*range(8)] * 2
    assert "pin_memory" in inputs(prof)["DataLoader"]
    assert [loop.name for loop in prof.diagnose().loops] == ["DataLoader"]


@pytest.mark.parametrize("workers", [0, 2])
def test_slow_pinning_is_transfer_on_one_thread(workers, tmp_path):
    prof, _ = profiled(pinning(Numbers(48, slow), SlowBatch, num_workers=workers))
    for each in prof, export.read_parquet(export.to_parquet(prof, tmp_path / "run.parquet")):
        assert_sleeps(each.diagnose(), "pin_memory", 0.02, "transfer")
        ((lane, _),) = places_of(each.diagnose(), "pin_memory", "transfer")
        assert (lane.workers, lane.queue is not None) == (1, workers > 0)
    assert_booked(prof, "slow", slow)


def test_a_thread_from_before_the_profile_follows_its_tags_and_guard():
    loader = pinning(Numbers(16), num_workers=1, persistent_workers=True)
    list(loader)
    with instrument.profile() as prof:
        for epoch in range(3):
            with instrument.tags(epoch=epoch), instrument.recording(epoch != 1):
                list(loader)
    assert [event.tags["epoch"] for event in spans(prof, "pin_memory")] == [0] * 4 + [2] * 4


def test_a_profile_may_begin_within_an_epoch():
    batches = iter(pinning(Numbers(64), num_workers=1))
    next(batches)
    with instrument.profile() as prof:
        assert len(list(batches)) == 15
    assert 13 <= counts(prof)["pin_memory"] <= 15  # two had been ordered


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_is_counted_and_raised_as_ever(workers):
    with pytest.raises(ValueError) as plain:
        list(pinning(Numbers(4), BadBatch, num_workers=workers))
    with instrument.profile() as prof, pytest.raises(ValueError) as recorded:
        list(pinning(Numbers(4), BadBatch, num_workers=workers))
    assert str(recorded.value).splitlines()[-1] == str(plain.value).splitlines()[-1]
    assert not hasattr(recorded.value, "__notes__")
    assert {stage.name: stage.errors for stage in prof.stages()}["pin_memory"] == 1
    for raised in plain, recorded:  # left to the collector, a worker takes five seconds to stop
        traceback.clear_frames(raised.tb)


@pytest.mark.filterwarnings("ignore:'pin_memory' argument is set")
def test_there_is_no_stage_where_torch_does_not_pin(monkeypatch):
    for asked in torch.cuda, getattr(torch, "accelerator", torch.cuda):
        monkeypatch.setattr(asked, "is_available", lambda: False)
    prof, batches = profiled(pinning(Numbers(4), num_workers=1))
    assert batches[0].samples == [0, 1, 2, 3] and "pin_memory" not in counts(prof)
