"""Batches that are pinned for a real GPU, by our pipe, the DataLoader and torchdata."""

import collections

import pytest
import torch
from loading import Numbers, assert_blames, counts, profiled, slow, spans
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader
from torchdata import nodes

import instrument
from datapipes import IterableWrapper

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.usefixtures("no_profiling_warning"),
]

Row = collections.namedtuple("Row", "inputs name")


def tensor(number):
    return torch.tensor([number])


@pytest.mark.parametrize("device", [None, 0, "cuda", "cuda:0", torch.device("cuda", 0)])
def test_tensors_are_pinned_inside_their_containers(device):
    rows = [Row({"x": [tensor(n)]}, "text") for n in range(8)]
    pinned = list(IterableWrapper(rows).pin_memory(device))
    assert pinned == rows and type(pinned[0]) is Row
    assert all(row.inputs["x"][0].is_pinned() for row in pinned)


def test_a_packed_sequence_is_pinned():
    [packed] = IterableWrapper([pack_sequence([torch.ones(3), torch.ones(2)])]).pin_memory()
    assert packed.is_pinned() and packed.batch_sizes.tolist() == [2, 2, 1]


def test_an_error_in_pinning_arrives_at_its_item():
    items = iter(IterableWrapper([tensor(0), tensor(1).cuda()]).pin_memory())
    assert next(items).is_pinned()
    with pytest.raises(RuntimeError, match="cannot pin"):
        next(items)


def test_the_diagnosis_sees_through_the_pipe():
    loader = DataLoader(Numbers(64, slow), batch_size=4, num_workers=2)
    with instrument.profile() as prof:
        batches = list(IterableWrapper(loader, deepcopy=False).pin_memory())
    assert all(batch.is_pinned() for batch in batches)
    assert torch.cat(batches).tolist() == list(range(64))
    assert_blames(prof, "slow", slow)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 2, "in_order": False},
        {"num_workers": 2, "multiprocessing_context": "spawn"},
    ],
)
def test_a_loader_that_pins_is_recorded_like_any_other(options):
    loader = DataLoader(Numbers(64, slow), batch_size=4, pin_memory=True, **options)
    with instrument.profile() as prof:
        batches = [batch for _ in range(2) for batch in loader]
    assert all(batch.is_pinned() for batch in batches)
    assert [counts(prof)[name] for name in ("DataLoader", "pin_memory", "slow")] == [32, 32, 128]
    assert_blames(prof, "slow", slow)
    by_id = {event.id: event for event in prof.events()}
    waits = [event for event in spans(prof, "DataLoader") if event.worker is None]
    fetches = [by_id[wait.link_id] if options else wait for wait in waits]
    samples = [[int(e.sample_key) for e in f.cpu_children if e.name == "Numbers"] for f in fetches]
    assert samples == [batch.tolist() for batch in batches]


def test_a_node_that_pins_is_a_queue():
    source = nodes.Mapper(nodes.Mapper(nodes.IterableWrapper(range(32)), slow), tensor)
    prof, items = profiled(nodes.Loader(nodes.PinMemory(source)))
    assert items == [[n] for n in range(32)]
    assert counts(prof)["PinMemory"] == 32
    assert_blames(prof, "Mapper(slow)", slow)
