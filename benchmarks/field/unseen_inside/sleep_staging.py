"""Score sleep stages from 30-second windows of overnight EEG, kept in one HDF5 file."""

import kit

# isort: split
import h5py
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

TRUTH = {
    "cause": "stage",
    "where": ["SleepWindows"],
    "fix": "Slice the HDF5 dataset, so that one window is read and not the whole night.",
    "line": 'np.array(night["eeg"])',
}
NIGHTS, WINDOWS, SAMPLES = 3, 192, 3000


def write(folder):
    rng = np.random.default_rng(0)
    with h5py.File(folder / "nights.h5", "w") as file:
        for number in range(NIGHTS):
            night = file.create_group(f"night{number}")
            night["eeg"] = rng.standard_normal((WINDOWS, 6, SAMPLES), dtype=np.float32)
            night["stage"] = rng.integers(0, 5, WINDOWS)


class SleepWindows(Dataset):
    def __init__(self, path):
        self.path = path
        self.file = None

    def __len__(self):
        return NIGHTS * WINDOWS

    def __getitem__(self, index):
        if self.file is None:
            self.file = h5py.File(self.path, "r")
        number, window = divmod(index, WINDOWS)
        night = self.file[f"night{number}"]
        eeg = night["eeg"] if kit.FIXED else np.array(night["eeg"])
        signal = eeg[window] - eeg[window].mean(axis=0)
        signal /= signal.std(axis=1, keepdims=True) + 1e-6
        return torch.from_numpy(signal), int(night["stage"][window])


def main():
    torch.manual_seed(0)
    dataset = SleepWindows(kit.data("inside_sleep_staging", write) / "nights.h5")
    loader = DataLoader(dataset, batch_size=16, shuffle=True)
    model = nn.Sequential(nn.Conv1d(6, 8, 25, 25), nn.ReLU(), nn.Flatten(), nn.Linear(960, 5))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with kit.timed_loop():
        for _ in range(1):
            for signals, stages in loader:
                loss = nn.functional.cross_entropy(model(signals), stages)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                kit.gpu_step(4)


if __name__ == "__main__":
    main()
