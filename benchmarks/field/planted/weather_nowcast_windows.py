"""Train a rain nowcaster on sliding windows of radar frames, batched as NumPy arrays."""

import kit

# isort: split
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

TRUTH = {
    "cause": "transfer",
    "where": [],
    "fix": "Return tensors, which travel in shared memory, instead of arrays that are pickled.",
}
FRAMES = 344
PAST, FUTURE = 18, 6
EPOCHS = 1


def write(folder):
    rng = np.random.default_rng(0)
    np.save(folder / "radar.npy", rng.standard_exponential((FRAMES, 192, 192), dtype=np.float32))


class RadarWindows(Dataset):
    def __init__(self, path):
        self.frames = np.load(path)

    def __len__(self):
        return len(self.frames) - PAST - FUTURE

    def __getitem__(self, index):
        now = index + PAST
        return self.frames[index:now], self.frames[now : now + FUTURE]


def numpy_collate(samples):
    past, future = zip(*samples, strict=True)
    return np.stack(past), np.stack(future)


def main():
    torch.manual_seed(0)
    windows = RadarWindows(kit.data("radar", write) / "radar.npy")
    loader = DataLoader(
        windows,
        batch_size=4,
        shuffle=True,
        num_workers=2,
        collate_fn=None if kit.FIXED else numpy_collate,
    )
    with kit.timed_loop():
        for _ in range(EPOCHS):
            for past, future in loader:
                past, future = torch.as_tensor(past), torch.as_tensor(future)
                kit.gpu_step(10)


if __name__ == "__main__":
    main()
