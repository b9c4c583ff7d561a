"""Classify bird calls. The recorders ran at 44.1 kHz and the model takes 16 kHz."""

import kit
import numpy as np
import soundfile
import torch
from scipy import signal
from torch import nn
from torch.utils.data import DataLoader, Dataset

TRUTH = {
    "cause": "stage",
    "where": ["BirdCalls", "load_clip", "to_model_rate"],
    "fix": "Design the resampling filter once, not for each clip.",
    "line": "taps = signal.firwin(",
}
FILTER = {"numtaps": 56_449, "cutoff": 1 / 441, "window": ("kaiser", 14.0)}
TAPS = signal.firwin(**FILTER) if kit.FIXED else None


def write(folder):
    rng = np.random.default_rng(0)
    for index in range(320):
        call = np.sin(np.arange(8820) * (0.1 + 0.05 * (index % 8))) + rng.normal(0, 0.3, 8820)
        soundfile.write(folder / f"{index % 8}_{index}.wav", 0.3 * call, 44_100)


def to_model_rate(wave):
    taps = TAPS
    if taps is None:
        taps = signal.firwin(**FILTER)
    return signal.resample_poly(wave, 160, 441, window=taps)


def load_clip(path):
    wave, _ = soundfile.read(path, dtype="float32")
    wave = to_model_rate(wave - wave.mean())
    return (wave / np.abs(wave).max()).astype(np.float32)


class BirdCalls(Dataset):
    def __init__(self, folder):
        self.paths = sorted(folder.glob("*.wav"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        return torch.from_numpy(load_clip(path))[None], int(path.name.split("_")[0])


def main():
    torch.manual_seed(0)
    dataset = BirdCalls(kit.data("inside_bird_calls", write))
    loader = DataLoader(
        dataset, batch_size=16, shuffle=True, num_workers=2, persistent_workers=True
    )
    model = nn.Sequential(nn.Conv1d(1, 8, 80, 80), nn.ReLU(), nn.Flatten(), nn.Linear(320, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with kit.timed_loop():
        for _ in range(2):
            for waves, species in loader:
                loss = nn.functional.cross_entropy(model(waves), species)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                kit.gpu_step(6)


if __name__ == "__main__":
    main()
