"""Datasets for the tests of our own loader, where spawned workers can import them."""

import contextlib
import os
import random
import time
from unittest import mock

import numpy
import torch

from datapipes.loading import automatic, pacing


class Draws:
    """Each sample is its index and a number from each global generator."""

    def __init__(self, count=24):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return index, random.gauss(0, 1), numpy.random.randn(), torch.rand(()).item()


class Calls(Draws):
    """Each sample is what `function` makes of its index."""

    def __init__(self, function, count=24):
        self.function, self.count = function, count

    def __getitem__(self, index):
        return self.function(index)


def pid(index):
    return os.getpid()


def plain(value):
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value


def epochs(loader, count=2):
    return [plain(list(loader)) for _ in range(count)]


def flat(loader):
    return [each for batch in loader for each in plain(batch)]


@contextlib.contextmanager
def eager():
    """Makes "auto" take two workers wherever that is safe, however fast the machine is."""

    def estimate(pace, *_):
        pace.workers = pace.latest = 2

    with (
        mock.patch.object(pacing.Pace, "estimate", estimate),
        mock.patch.object(pacing.Pace, "update", lambda *_: None),
        mock.patch.object(automatic, "PLAIN_LOAD_S", -1),
    ):
        yield


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)
