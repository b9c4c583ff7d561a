"""Train a word recognizer on crops from an LMDB that sits on a network mount."""

import kit

# isort: split
import functools
import io
import string
import time

import lmdb
import numpy as np
import torch
from PIL import Image, ImageDraw
from torch.utils.data import DataLoader, Dataset

TRUTH = {
    "cause": "stage",
    "where": ["WordCrops", "read_record"],
    "fix": "Use 8 workers instead of 2, so that more reads from the mount overlap.",
}
WORDS = 1024
MOUNT_LATENCY = 0.004


def write(folder):
    rng = np.random.default_rng(0)
    with lmdb.open(str(folder), map_size=1 << 26) as env, env.begin(write=True) as txn:
        for i in range(WORDS):
            word = "".join(rng.choice(list(string.ascii_lowercase), 8))
            image = Image.new("L", (100, 32), int(rng.integers(150, 255)))
            ImageDraw.Draw(image).text((10, 10), word, fill=0)
            buffer = io.BytesIO()
            image.save(buffer, "PNG")
            txn.put(b"image-%09d" % i, buffer.getvalue())
            txn.put(b"label-%09d" % i, word.encode())


@functools.cache
def open_database(root):
    return lmdb.open(str(root), readonly=True, lock=False, readahead=False)


def read_record(root, index):
    time.sleep(MOUNT_LATENCY)
    with open_database(root).begin() as txn:
        return txn.get(b"image-%09d" % index), txn.get(b"label-%09d" % index)


class WordCrops(Dataset):
    def __init__(self, root):
        self.root = root

    def __len__(self):
        return WORDS

    def __getitem__(self, index):
        png, word = read_record(self.root, index)
        image = np.array(Image.open(io.BytesIO(png)), dtype=np.float32) / 127.5 - 1
        return torch.from_numpy(image)[None], torch.tensor([c - ord("a") + 1 for c in word])


def main():
    torch.manual_seed(0)
    crops = WordCrops(kit.data("scene_text", write))
    loader = DataLoader(crops, batch_size=16, shuffle=True, num_workers=8 if kit.FIXED else 2)
    with kit.timed_loop():
        for _images, _targets in loader:
            kit.gpu_step(12)


if __name__ == "__main__":
    main()
