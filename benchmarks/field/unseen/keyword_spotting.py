"""Trains a keyword spotter on one-second clips with room reverb and log-spectrogram features."""

import kit

# isort: split
import numpy as np
import soundfile as sf
import torch
from scipy import signal
from torch import nn
from torch.utils.data import DataLoader, Dataset

TRUTH = {
    "cause": "stage",
    "where": ["RoomReverb"],
    "fix": "Convolves with the impulse response by FFT instead of directly.",
}
RATE, CLIPS, WORDS = 16000, 480, 12


def write(folder):
    rng = np.random.default_rng(0)
    t = np.arange(RATE) / RATE
    for i in range(CLIPS):
        tone = 0.3 * np.sin(2 * np.pi * (200 + 60 * (i % WORDS)) * t)
        sf.write(folder / f"{i % WORDS}_{i}.flac", tone + rng.normal(0, 0.02, RATE), RATE)
    np.save(folder / "rooms.npy", rng.normal(size=(8, 8000)) * np.exp(-np.linspace(0, 7, 8000)))


class Gain:
    def __call__(self, wave):
        return wave * 10 ** (np.random.uniform(-6, 6) / 20)


class RoomReverb:
    def __init__(self, rooms, p):
        self.rooms, self.p = rooms, p

    def __call__(self, wave):
        if np.random.rand() > self.p:
            return wave
        room = self.rooms[np.random.randint(len(self.rooms))]
        wet = signal.fftconvolve(wave, room) if kit.FIXED else np.convolve(wave, room)
        return wet[: len(wave)] / np.linalg.norm(room)


class LogSpectrogram:
    def __call__(self, wave):
        wave = torch.from_numpy(wave).float()
        spec = torch.stft(wave, 256, 160, window=torch.hann_window(256), return_complex=True)
        return spec.abs().log1p()


class Commands(Dataset):
    def __init__(self, root, effects):
        self.files, self.effects = sorted(root.glob("*.flac")), effects

    def __len__(self):
        return len(self.files)

    def __getitem__(self, i):
        x, _ = sf.read(self.files[i])
        for effect in self.effects:
            x = effect(x)
        return x, int(self.files[i].stem.split("_")[0])


if __name__ == "__main__":
    torch.manual_seed(0)
    root = kit.data("unseen-keywords", write)
    effects = [Gain(), RoomReverb(np.load(root / "rooms.npy"), p=0.3), LogSpectrogram()]
    loader = DataLoader(Commands(root, effects), batch_size=12, shuffle=True, num_workers=1)
    model = nn.Sequential(nn.Conv1d(129, 32, 5), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten())
    model.append(nn.Linear(32, WORDS))
    opt = torch.optim.Adam(model.parameters())
    with kit.timed_loop():
        for x, y in loader:
            opt.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            opt.step()
