"""Trains a species classifier on camera-trap photos streamed from tar shards."""

import kit

# isort: split
import io
import random

import numpy as np
import torch
import webdataset as wds
from PIL import Image, ImageEnhance, ImageOps
from torch.utils.data import DataLoader

TRUTH = {
    "cause": "stage",
    "where": ["upright", "open_photo"],
    "fix": "Asks the JPEG decoder for a reduced image, instead of decoding every pixel.",
}
SHARDS, PER_SHARD, SIZE = 8, 32, 128


def write(folder):
    rng = np.random.default_rng(0)
    for shard in range(SHARDS):
        with wds.TarWriter(str(folder / f"traps-{shard:02d}.tar")) as sink:
            for i in range(PER_SHARD):
                size = (2880, 2160) if i % 4 == 0 else (640, 480)
                scene = Image.fromarray(rng.integers(0, 256, (24, 32, 3), dtype="uint8"))
                jpeg = io.BytesIO()
                scene.resize(size, Image.BILINEAR).save(jpeg, "JPEG", quality=75)
                sink.write({"__key__": f"{shard}_{i}", "jpg": jpeg.getvalue(), "cls": i % 10})


def open_photo(data):
    photo = Image.open(io.BytesIO(data))
    if kit.FIXED:
        photo.draft("RGB", (2 * SIZE, 2 * SIZE))
    return photo


def upright(photo):
    return ImageOps.exif_transpose(photo).convert("RGB")


def augment(photo):
    w, h = photo.size
    side = int(h * random.uniform(0.7, 1))
    x, y = random.randint(0, w - side), random.randint(0, h - side)
    photo = photo.resize((SIZE, SIZE), Image.NEAREST, box=(x, y, x + side, y + side))
    photo = ImageEnhance.Contrast(photo).enhance(random.uniform(0.7, 1.3))
    return torch.from_numpy(np.array(photo)).permute(2, 0, 1)


if __name__ == "__main__":
    torch.manual_seed(0)
    shards = sorted(str(p) for p in kit.data("unseen-traps", write).glob("*.tar"))
    photos = (
        wds.WebDataset(shards, shardshuffle=False, empty_check=False)
        .shuffle(16)
        .to_tuple("jpg", "cls")
        .map_tuple(open_photo, int)
        .map_tuple(upright, None)
        .map_tuple(augment, None)
    )
    loader = DataLoader(photos, batch_size=8, num_workers=2)
    with kit.timed_loop():
        for images, _labels in loader:
            images.float().div_(255)
            kit.gpu_step(10)
