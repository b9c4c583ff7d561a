"""Train a denoiser on clean patches, to which noise is added as they are loaded."""

import kit
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, get_worker_info

TRUTH = {
    "cause": None,
    "where": [],
    "fix": "Give the dataset's generator each worker's own seed, in worker_init_fn.",
    "finding": "same_random",
}


def write(folder):
    rng = np.random.default_rng(0)
    np.save(folder / "clean.npy", rng.integers(0, 256, (256, 1, 48, 48), np.uint8))


class NoisyPatches(Dataset):
    def __init__(self, folder, seed):
        self.images = np.load(folder / "clean.npy")
        self.rng = np.random.default_rng(seed)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        top, left = self.rng.integers(0, 24, 2)
        clean = self.images[index, :, top : top + 24, left : left + 24].astype(np.float32) / 255
        sigma = self.rng.uniform(0.02, 0.2)
        noisy = clean + self.rng.normal(0, sigma, clean.shape).astype(np.float32)
        return noisy, clean


def seed_worker(_):
    worker = get_worker_info()
    worker.dataset.rng = np.random.default_rng(worker.seed)


def collate(samples):
    return [np.stack(field) for field in zip(*samples, strict=True)]


def main():
    torch.manual_seed(0)
    loader = DataLoader(
        NoisyPatches(kit.data("inside_photo_denoising", write), seed=42),
        batch_size=16,
        shuffle=True,
        num_workers=2,
        collate_fn=collate,
        worker_init_fn=seed_worker if kit.FIXED else None,
    )
    model = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 1, 3, padding=1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with kit.timed_loop():
        for _ in range(2):
            for batch in loader:
                noisy, clean = map(torch.from_numpy, batch)
                loss = nn.functional.mse_loss(model(noisy), clean)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                kit.gpu_step(82)


if __name__ == "__main__":
    main()
