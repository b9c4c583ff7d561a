"""Regress particle energy from calorimeter images kept in one HDF5 file."""

import kit

# isort: split
import h5py
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

TRUTH = {
    "cause": "stage",
    "where": ["ShowerEvents"],
    "fix": "Read a repacked file with one event per chunk, so a read inflates only that event.",
}
EVENTS = 1792
EPOCHS = 1


def write(folder):
    rng = np.random.default_rng(0)
    cells = rng.poisson(0.4, (EVENTS, 64, 64)).astype(np.float32)
    for name, rows in (("events.h5", 64), ("repacked.h5", 1)):
        with h5py.File(folder / name, "w") as file:
            file.create_dataset("cells", data=cells, chunks=(rows, 64, 64), compression="gzip")
            file["energy"] = cells.sum(axis=(1, 2))


class ShowerEvents(Dataset):
    def __init__(self, path):
        self.path = path
        self.file = None
        with h5py.File(path) as file:
            self.energy = file["energy"][:]

    def __len__(self):
        return len(self.energy)

    def __getitem__(self, index):
        if self.file is None:  # a handle cannot be shared between workers
            self.file = h5py.File(self.path)
        cells = np.log1p(self.file["cells"][index])
        return torch.from_numpy(cells)[None], self.energy[index]


def main():
    torch.manual_seed(0)
    path = kit.data("calorimeter", write) / ("repacked.h5" if kit.FIXED else "events.h5")
    loader = DataLoader(ShowerEvents(path), batch_size=32, shuffle=True, num_workers=2)
    with kit.timed_loop():
        for epoch in range(EPOCHS):
            seen = 0
            for cells, _energy in loader:
                kit.gpu_step(12)
                seen += len(cells)
            print(f"epoch {epoch}: {seen} events")


if __name__ == "__main__":
    main()
