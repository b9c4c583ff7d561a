"""Decode imagined movements from whitened multichannel EEG trials."""

import os

import kit

os.environ["OPENBLAS_NUM_THREADS"] = "1" if kit.FIXED else str(os.cpu_count())

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

TRUTH = {
    "cause": "stage",
    "where": ["Trials", "whiten"],
    "fix": "Give OpenBLAS one thread in each worker.",
    "finding": "oversubscribed",
}
TRIALS, CHANNELS, SAMPLES = 128, 64, 512


def write(folder):
    rng = np.random.default_rng(0)
    np.save(folder / "trials.npy", rng.standard_normal((TRIALS, CHANNELS, SAMPLES), np.float32))


def whiten(trial):
    trial = trial - trial.mean(axis=1, keepdims=True)
    values, vectors = np.linalg.eigh(trial @ trial.T / SAMPLES)
    return (vectors / np.sqrt(values + 1e-6)) @ vectors.T @ trial


class Trials(Dataset):
    def __init__(self, folder):
        self.trials = np.load(folder / "trials.npy")

    def __len__(self):
        return len(self.trials)

    def __getitem__(self, index):
        trial = whiten(self.trials[index].astype(np.float64))
        power = np.square(trial).reshape(CHANNELS, 8, -1).mean(axis=2)
        return torch.from_numpy(np.log(power)).float(), index % 4


def main():
    torch.manual_seed(0)
    dataset = Trials(kit.data("inside_motor_imagery", write))
    loader = DataLoader(dataset, batch_size=4, shuffle=True, num_workers=2, persistent_workers=True)
    model = nn.Sequential(nn.Flatten(), nn.Linear(CHANNELS * 8, 32), nn.ELU(), nn.Linear(32, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with kit.timed_loop():
        for _ in range(2):
            for powers, movements in loader:
                loss = nn.functional.cross_entropy(model(powers), movements)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                kit.gpu_step(4)


if __name__ == "__main__":
    main()
