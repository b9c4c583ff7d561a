"""Recording must not add a full garbage collection, in each worker or needlessly before them."""

import gc
import sys

import pytest
import torch
from torch.utils.data import DataLoader

import instrument
from _native.adapters.garbage import objects_until_full_collection


def full_collections():
    return gc.get_stats()[2]["collections"]


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="its collector has no such rule")
@pytest.mark.parametrize(("room", "collections"), [(8_000, 1), (25_000, 0)])
def test_a_full_collection_runs_before_the_workers_only_if_it_is_near(room, collections):
    ballast = [[] for _ in range(200_000)]
    with instrument.profile():
        list(DataLoader(range(2), num_workers=1))  # what it imports is then part of the heap
        gc.collect()
        for _ in range(gc.get_threshold()[2]):
            gc.collect(1)
        while objects_until_full_collection() > room:
            ballast += [[] for _ in range(500)]
            gc.collect(1)
        before = full_collections()
        assert len(list(DataLoader(range(2), num_workers=1))) == 2
        assert full_collections() - before == collections


def test_a_worker_calls_modules_as_torch_does():
    class Asking:
        def __getitem__(self, index):
            return torch.nn.Module.__call__.__code__ is plain

    plain = torch.nn.Module.__call__.__code__
    with instrument.profile():
        assert torch.nn.Module.__call__.__code__ is not plain
        assert all(DataLoader(Asking(), None, sampler=range(2), num_workers=1))
