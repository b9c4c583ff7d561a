"""Trains an arrhythmia classifier on two ranks, each holding one hospital's recordings."""

import kit

# isort: split
import os
import tempfile
import time

import numpy as np
import torch
import torch.distributed as dist
from scipy import signal
from torch import nn
from torch.utils.data import DataLoader, Dataset

TRUTH = {
    "cause": "stage",
    "where": ["Share", "read", "Recordings"],
    "fix": "Reads the second hospital's recordings from local disk, not from the network share.",
    "rank": 1,
}
RECORDS = 400


def write(folder):
    rng = np.random.default_rng(0)
    for site in range(2):
        for i in range(RECORDS):
            np.save(folder / f"{site}_{i}.npy", rng.integers(-500, 500, (4, 1000), dtype="int16"))


class Share:
    def __init__(self, root, latency):
        self.root, self.latency = root, latency

    def read(self, name):
        if self.latency:
            time.sleep(self.latency * (8 if np.random.rand() < 0.1 else 1))
        return np.load(self.root / name)


class Recordings(Dataset):
    def __init__(self, share, site):
        self.share, self.site = share, site
        self.band = signal.butter(2, (0.5, 40), "bandpass", fs=250, output="sos")

    def __len__(self):
        return RECORDS

    def __getitem__(self, i):
        leads = self.share.read(f"{self.site}_{i}.npy")
        return signal.sosfilt(self.band, leads / 500).astype("float32"), i % 5


def train(rank, root, rendezvous):
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2)
    torch.manual_seed(0)
    share = Share(root, latency=0.003 if rank == 1 and not kit.FIXED else 0)
    loader = DataLoader(Recordings(share, rank), batch_size=10, shuffle=True, num_workers=1)
    net = nn.Sequential(nn.Conv1d(4, 16, 9, 4), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 248, 5))
    model = nn.parallel.DistributedDataParallel(net)
    opt = torch.optim.SGD(model.parameters(), lr=0.01)

    def epoch():
        for x, y in loader:
            opt.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            opt.step()

    dist.barrier()
    if rank == 0:
        with kit.timed_loop():
            epoch()
    else:
        epoch()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as tmp:
        args = (kit.data("unseen-ecg", write), f"file://{tmp}/rendezvous")
        torch.multiprocessing.start_processes(train, args, nprocs=2, start_method="fork")
