"""Classify land cover in multispectral patches, through a wrapper that prepares each batch."""

import kit

# isort: split
import h5py
import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

TRUTH = {
    "cause": "wrapped",
    "where": ["DeviceLoader", "stretch_contrast"],
    "fix": "Estimate each band's percentiles from every 64th pixel instead of from all of them.",
}
PATCHES = 416
EPOCHS = 2


def write(folder):
    rng = np.random.default_rng(0)
    with h5py.File(folder / "patches.h5", "w") as file:
        file["bands"] = rng.integers(0, 10_000, (PATCHES, 6, 64, 64), dtype=np.int16)
        file["cover"] = rng.integers(0, 10, PATCHES)


def stretch_contrast(bands):
    pixels = bands[..., ::8, ::8] if kit.FIXED else bands
    pixels = pixels.transpose(0, 1).flatten(1)
    low, high = torch.quantile(pixels, torch.tensor([0.02, 0.98]), dim=1)[..., None, None]
    return ((bands - low) / (high - low)).clamp(0, 1)


class DeviceLoader:
    def __init__(self, loader, device):
        self.loader, self.device = loader, device

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        for bands, cover in self.loader:
            yield stretch_contrast(bands.float()).to(self.device), cover.to(self.device)


def main():
    torch.manual_seed(0)
    with h5py.File(kit.data("land_cover", write) / "patches.h5") as file:
        patches = TensorDataset(torch.tensor(file["bands"][:]), torch.tensor(file["cover"][:]))
    loader = DataLoader(patches, batch_size=16, shuffle=True, num_workers=2)
    batches = DeviceLoader(loader, torch.device("cpu"))
    with kit.timed_loop():
        for epoch in range(EPOCHS):
            for _bands, _cover in batches:
                kit.gpu_step(10)
            print(f"epoch {epoch}: {len(batches)} steps")


if __name__ == "__main__":
    main()
