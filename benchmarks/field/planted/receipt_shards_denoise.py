"""Classify scanned receipts that are streamed from WebDataset shards."""

import kit

# isort: split
import cv2
import numpy as np
import torch
import webdataset as wds
from torch.utils.data import DataLoader

TRUTH = {
    "cause": "stage",
    "where": ["clean_scan"],
    "fix": "Remove scanner noise with a median filter instead of non-local means.",
}
SHARDS = 16
PER_SHARD = 20
EPOCHS = 1
cv2.setNumThreads(0)


def write(folder):
    rng = np.random.default_rng(0)
    for shard in range(SHARDS):
        with open(folder / f"{shard:03}.tar", "wb") as file, wds.TarWriter(file) as sink:
            for i in range(PER_SHARD):
                page = rng.normal(220, 12, (128, 96)).clip(0, 255).astype(np.uint8)
                for y in range(15, 128, 15):
                    cv2.putText(page, f"{rng.uniform(1, 999):.2f}", (8, y), 0, 0.4, 0)
                png = cv2.imencode(".png", page)[1].tobytes()
                sink.write({"__key__": f"{shard}_{i}", "png": png, "cls": i % 5})


def decode(sample):
    page = cv2.imdecode(np.frombuffer(sample["png"], np.uint8), cv2.IMREAD_GRAYSCALE)
    return page, int(sample["cls"])


def clean_scan(sample):
    page, label = sample
    if kit.FIXED:
        return cv2.medianBlur(page, 3), label
    return cv2.fastNlMeansDenoising(page, h=12), label


def to_tensor(sample):
    page, label = sample
    return torch.from_numpy(page)[None] / 255, label


def main():
    shards = sorted(str(path) for path in kit.data("receipts", write).glob("*.tar"))
    receipts = (
        wds.WebDataset(shards, shardshuffle=False, empty_check=False)
        .shuffle(64)
        .map(decode)
        .map(clean_scan)
        .map(to_tensor)
    )
    loader = DataLoader(receipts, batch_size=4, num_workers=2)
    with kit.timed_loop():
        for _ in range(EPOCHS):
            for _pages, _labels in loader:
                kit.gpu_step(8)


if __name__ == "__main__":
    main()
