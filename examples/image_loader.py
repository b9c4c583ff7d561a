"""Trains a small model on tar shards of JPEGs through a DataLoader, and says why the loop waits.

    python examples/image_loader.py [FOLDER]

The folder's `*.tar` files hold a `NAME.jpg` and a `NAME.cls` with a class number for each sample.
With no folder, shards are generated. Needs torch, numpy and Pillow.
"""

from __future__ import annotations

import argparse
import io
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import numpy
import PIL.Image
import torch

import instrument
from datapipes import FileLister, IterDataPipe

CLASSES = 10
SIDE = 64

Sample = tuple[Any, int]


def write_shards(folder: Path, shards: int = 4, samples: int = 256, side: int = 256) -> list[Path]:
    """Write `samples` noisy pictures to each shard. A picture's class is its brightness."""
    random = numpy.random.default_rng(0)
    Path(folder).mkdir(parents=True, exist_ok=True)
    paths = [Path(folder, f"shard-{shard}.tar") for shard in range(shards)]
    for shard, path in enumerate(paths):
        with tarfile.open(path, "w") as archive:
            for number in range(shard * samples, (shard + 1) * samples):
                label = number % CLASSES
                pixels = random.integers(0, 64, (32, 32, 3), "uint8") + 20 * label
                PIL.Image.fromarray(pixels).resize((side, side)).save(jpeg := io.BytesIO(), "JPEG")
                for extension, content in ("jpg", jpeg.getvalue()), ("cls", b"%d" % label):
                    header = tarfile.TarInfo(f"{number:05}.{extension}")
                    header.size = len(content)
                    archive.addfile(header, io.BytesIO(content))
    return paths


def decode(sample: dict[str, Any]) -> Sample:
    return PIL.Image.open(sample[".jpg"]).convert("RGB"), int(sample[".cls"].read())


def resize(sample: Sample) -> Sample:
    image, label = sample
    return numpy.asarray(image.resize((SIDE, SIDE))), label


def collate(samples: list[Sample]) -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = zip(*samples, strict=True)
    return torch.from_numpy(numpy.stack(images)).permute(0, 3, 1, 2), torch.tensor(labels)


def build(folder: Path, batch_size: int = 32) -> IterDataPipe[tuple[torch.Tensor, torch.Tensor]]:
    """Batches of images and labels. Workers divide the shards, so none is read twice."""
    shards = FileLister(folder, "*.tar").shuffle().sharding_filter()
    samples = shards.open_files("b").load_from_tar().webdataset().shuffle(buffer_size=100)
    return samples.map(decode).map(resize).batch(batch_size).map(collate)


def train(folder: Path) -> None:
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 8, kernel_size=4, stride=4),
        torch.nn.ReLU(),
        torch.nn.AdaptiveAvgPool2d(1),
        torch.nn.Flatten(),
        torch.nn.Linear(8, CLASSES),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = torch.utils.data.DataLoader(build(folder), batch_size=None, num_workers=2)
    torch.set_num_threads(1)  # leaves the other cores to the workers

    seen = 0
    with instrument.profile() as prof:
        for images, labels in loader:
            with instrument.record_function("train step"):
                optimizer.zero_grad()
                loss = torch.nn.functional.cross_entropy(model(images / 255), labels % CLASSES)
                loss.backward()
                optimizer.step()
            seen += len(labels)
    print(f"Trained on {seen:,} images.\n")
    print(prof.report())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="default: generated shards")
    folder = parser.parse_args().folder
    if folder is None:
        with tempfile.TemporaryDirectory() as scratch:
            write_shards(Path(scratch))
            train(Path(scratch))
    elif folder.is_dir() and any(FileLister(folder, "*.tar")):
        train(folder)
    else:
        parser.error(f"{str(folder)!r} is not a folder of .tar files")


if __name__ == "__main__":
    main()
