"""Trains a handwriting recogniser on elastically distorted word images from an LMDB store."""

import kit

# isort: split
import os
import time

import cv2
import lmdb
import numpy as np
import torch
from scipy import ndimage
from torch.utils.data import DataLoader, Dataset

TRUTH = {"cause": None, "where": [], "fix": None}
WORDS, HEIGHT, WIDTH = 90, 48, 160
cv2.setNumThreads(0)


def write(folder):
    rng = np.random.default_rng(0)
    with lmdb.open(str(folder), map_size=2**25) as env, env.begin(write=True) as txn:
        for i in range(WORDS):
            word = bytes(rng.integers(97, 123, 7).tolist())
            page = rng.integers(220, 256, (HEIGHT, WIDTH), dtype="uint8")
            cv2.putText(page, word.decode(), (4, 34), cv2.FONT_HERSHEY_SCRIPT_SIMPLEX, 1, 0, 2)
            txn.put(b"image-%d" % i, cv2.imencode(".png", page)[1].tobytes())
            txn.put(b"label-%d" % i, word)


def elastic(image, alpha=30, sigma=5):
    shift = ndimage.gaussian_filter(np.random.uniform(-1, 1, (2, *image.shape)), (0, sigma, sigma))
    grid = np.indices(image.shape) + alpha * shift
    return ndimage.map_coordinates(image, grid, order=1, mode="nearest")


class Words(Dataset):
    def __init__(self, root):
        self.root, self.env, self.pid = root, None, None

    def __len__(self):
        return WORDS

    def fetch(self, i):
        if self.pid != os.getpid():
            self.env = lmdb.open(str(self.root), readonly=True, lock=False)
            self.pid = os.getpid()
        time.sleep(0.001)  # the store is on a network volume
        with self.env.begin() as txn:
            return txn.get(b"image-%d" % i), txn.get(b"label-%d" % i)

    def __getitem__(self, i):
        png, word = self.fetch(i)
        image = elastic(cv2.imdecode(np.frombuffer(png, "uint8"), cv2.IMREAD_GRAYSCALE))
        return torch.from_numpy(image)[None] / 255, word.decode()


if __name__ == "__main__":
    torch.manual_seed(0)
    words = Words(kit.data("unseen-handwriting", write))
    loader = DataLoader(words, batch_size=3, shuffle=True, num_workers=1)
    with kit.timed_loop():
        for _images, _targets in loader:
            kit.gpu_step(90)
