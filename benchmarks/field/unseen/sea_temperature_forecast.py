"""Predicts tomorrow's sea surface temperature from four days of a gridded HDF5 archive."""

import kit

# isort: split
import h5py
import numpy as np
import torch
from scipy import ndimage
from torch import nn
from torch.utils.data import DataLoader, Dataset

TRUTH = {
    "cause": "stage",
    "where": ["Archive", "window", "Patches"],
    "fix": "Reads a copy of the archive whose compressed chunks are small tiles, not whole maps.",
}
DAYS, LAT, LON, SIZE = 96, 256, 384, 32


def write(folder):
    rng = np.random.default_rng(0)
    sst = (15 + rng.normal(0, 2, (DAYS, LAT, LON))).round(1).astype("float32")
    for name, chunks in (("sst.h5", (1, LAT, LON)), ("sst_tiled.h5", (2, SIZE, SIZE))):
        with h5py.File(folder / name, "w") as f:
            f.create_dataset("sst", data=sst, chunks=chunks, compression="gzip")


class Archive:
    def __init__(self, path):
        self.path, self.file = path, None

    def window(self, day, row, col):
        if self.file is None:
            self.file = h5py.File(self.path, "r")
        return self.file["sst"][day : day + 5, row : row + SIZE, col : col + SIZE]


def anomalies(cube):
    return ndimage.gaussian_filter((cube - 15) / 2, sigma=(0, 1, 1))


class Patches(Dataset):
    def __init__(self, archive, count):
        self.archive = archive
        limits = (DAYS - 5, LAT - SIZE, LON - SIZE)
        self.corners = np.random.default_rng(1).integers(0, limits, (count, 3))

    def __len__(self):
        return len(self.corners)

    def __getitem__(self, i):
        cube = anomalies(self.archive.window(*self.corners[i]))
        return {"past": cube[:4], "next": cube[4:]}


def main():
    torch.manual_seed(0)
    root = kit.data("unseen-sst", write)
    archive = Archive(root / ("sst_tiled.h5" if kit.FIXED else "sst.h5"))
    loader = DataLoader(Patches(archive, 544), batch_size=8, shuffle=True, num_workers=2)
    net = nn.Sequential(nn.Conv2d(4, 16, 3, padding=1), nn.GELU(), nn.Conv2d(16, 1, 3, padding=1))
    opt = torch.optim.AdamW(net.parameters())
    with kit.timed_loop():
        for batch in loader:
            nn.functional.mse_loss(net(batch["past"]), batch["next"]).backward()
            opt.step()
            opt.zero_grad()


if __name__ == "__main__":
    main()
