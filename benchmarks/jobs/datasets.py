"""Six map-style datasets, each with its batches and its training step."""

from __future__ import annotations

import functools
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import torch
from torch.utils.data import default_collate

from jobs import work

VOLUMES, VOLUME_SIDE = 8, 112


@dataclass
class Job:
    sample: Callable[[int], Any]
    batches: int  # in an epoch
    batch_size: int
    step_s: float  # for which the loop waits for its device
    epochs: int = 1
    collate: Callable[[list[Any]], Any] = default_collate
    blocks: bool = False

    def __len__(self) -> int:
        return self.batches * self.batch_size

    def __getitem__(self, index: int) -> Any:
        return self.sample(index)

    def batch(self, indices: list[int]) -> Any:
        return self.collate([self.sample(index) for index in indices])

    def step(self, batch: Any) -> None:
        """Reads all of a large batch, as a copy to a device would."""
        if isinstance(batch, torch.Tensor | numpy.ndarray):
            numpy.asarray(batch).max()
        time.sleep(self.step_s)


def write(folder: Path) -> None:
    work.write_pictures(folder)
    work.write_shards(folder)
    noise = numpy.random.default_rng(0)
    for number in range(VOLUMES):
        numpy.save(folder / f"{number}.npy", noise.integers(-999, 999, (VOLUME_SIDE,) * 3, "int16"))


def picture(paths: list[str], index: int) -> torch.Tensor:
    pixels = torch.from_numpy(work.augment(paths[index % len(paths)]))
    return pixels.permute(2, 0, 1).contiguous().float().div_(255)


def volume(folder: Path, index: int) -> torch.Tensor:
    voxels = torch.from_numpy(numpy.load(folder / f"{index % VOLUMES}.npy"))
    return voxels.flip(random.randrange(3)).float().clamp_(-500, 500).mul_(random.random())


def detections(index: int) -> dict[str, torch.Tensor]:
    boxes = torch.rand(1 + index % 9, 4)
    areas = (boxes[:, 2:] - boxes[:, :2]).abs().prod(1)
    return {"boxes": boxes, "areas": areas, "labels": areas.argsort(), "id": torch.tensor(index)}


def tokens(folder: Path, texts: list[str], index: int) -> torch.Tensor:
    return torch.tensor(work.tokenizer(folder).encode(texts[index % len(texts)]).ids)


def uneven(index: int) -> torch.Tensor:
    """Computes for about 0.5 ms, and one sample in fifty for sixty times as long."""
    return torch.tensor(sum(range(3_000_000 if index * 7919 % 50 == 0 else 50_000)))


def job_named(name: str, folder: Path, port: int) -> Job:
    if name == "JPEGs":
        return Job(functools.partial(picture, work.pictures(folder)), 96, 32, 0.01)
    if name == "volumes":
        return Job(functools.partial(volume, folder), 150, 4, 0.004)
    if name == "small tensors":
        return Job(detections, 900, 32, 0.001, collate=list)
    if name == "text":
        texts = [each["text"] for each in work.records(work.shards(folder)[:2])]
        work.tokenizer(folder)
        return Job(functools.partial(tokens, folder, texts), 250, 32, 0.003)
    if name == "slow storage":
        return Job(functools.partial(work.fetch, port), 200, 32, 0.008, blocks=True)
    return Job(uneven, 12, 16, 0.005, epochs=12)


NAMES = "JPEGs", "volumes", "small tensors", "text", "slow storage", "uneven samples"
