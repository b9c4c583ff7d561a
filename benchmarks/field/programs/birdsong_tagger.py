"""Tag bird species in one-second crops of field recordings."""

import kit

# isort: split
import random

import numpy as np
import soundfile as sf
import torch
from scipy import signal
from torch.utils.data import DataLoader, Dataset

TRUTH = {
    "cause": "stage",
    "where": ["Recordings", "load_crop"],
    "fix": "Seek to the crop, instead of decoding and resampling the whole recording.",
}
SOURCE_RATE = 44100
RATE = 16000
SECONDS = 15
EPOCHS = 2


def write(folder):
    rng = np.random.default_rng(0)
    t = np.arange(SECONDS * SOURCE_RATE) / SOURCE_RATE
    for i in range(32):
        song = 0.3 * np.sin(2 * np.pi * (1500 + 100 * i) * t + 40 * np.sin(9 * t))
        sf.write(folder / f"{i:03}.flac", song + rng.normal(0, 0.02, len(t)), SOURCE_RATE)


def load_crop(path, second):
    if kit.FIXED:
        audio, rate = sf.read(path, start=second * SOURCE_RATE, frames=SOURCE_RATE)
        return signal.resample_poly(audio, RATE, rate)
    audio, rate = sf.read(path)
    return signal.resample_poly(audio, RATE, rate)[second * RATE : (second + 1) * RATE]


def log_spectrogram(audio):
    _, _, power = signal.spectrogram(audio, RATE, nperseg=400, noverlap=240)
    return torch.from_numpy(np.log(power + 1e-10)).float()


class Recordings(Dataset):
    def __init__(self, root, crops_per_file=4):
        self.paths = sorted(root.glob("*.flac")) * crops_per_file

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        audio = load_crop(path, random.randrange(SECONDS))
        return log_spectrogram(audio), int(path.stem) % 8


def main():
    torch.manual_seed(0)
    recordings = Recordings(kit.data("birdsong", write))
    loader = DataLoader(
        recordings, batch_size=4, shuffle=True, num_workers=2, persistent_workers=True
    )
    with kit.timed_loop():
        for _ in range(EPOCHS):
            for _spectrograms, _species in loader:
                kit.gpu_step(12)


if __name__ == "__main__":
    main()
