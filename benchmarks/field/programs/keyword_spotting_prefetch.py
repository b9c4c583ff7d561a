"""Train a keyword spotter on clips from a file server, read ahead by a background thread."""

import kit

# isort: split
import queue
import threading
import time

import numpy as np
import soundfile as sf
import torch
from torch.utils.data import DataLoader, Dataset

TRUTH = {"cause": None, "where": [], "fix": None}
RATE = 16000
SERVER_LATENCY = 0.003


def write(folder):
    rng = np.random.default_rng(0)
    for i in range(384):
        sf.write(folder / f"{i % 12}_{i}.wav", rng.normal(0, 0.1, RATE), RATE)


class Clips(Dataset):
    def __init__(self, root):
        self.paths = sorted(root.glob("*.wav"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        time.sleep(SERVER_LATENCY)
        audio, _ = sf.read(path, dtype="float32")
        return torch.from_numpy(audio / np.abs(audio).max()), int(path.stem.split("_")[0])


class BackgroundLoader:
    def __init__(self, loader, depth=4):
        self.loader, self.depth = loader, depth

    def fill(self, batches):
        try:
            for batch in self.loader:
                batches.put(batch)
        except Exception as error:
            batches.put(error)
        else:
            batches.put(None)

    def __iter__(self):
        batches = queue.Queue(self.depth)
        threading.Thread(target=self.fill, args=(batches,), daemon=True).start()
        while (batch := batches.get()) is not None:
            if isinstance(batch, Exception):
                raise batch
            yield batch


def main():
    torch.manual_seed(0)
    loader = DataLoader(Clips(kit.data("keywords", write)), batch_size=8, shuffle=True)
    with kit.timed_loop():
        for _audio, _keywords in BackgroundLoader(loader):
            kit.gpu_step(50)


if __name__ == "__main__":
    main()
