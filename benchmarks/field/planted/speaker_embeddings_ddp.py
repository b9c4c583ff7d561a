"""Train a speaker classifier on two ranks, of which only the first has a local copy of the data."""

import kit

# isort: split
import contextlib
import os
import socket
import tempfile
import time

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

TRUTH = {
    "cause": "stage",
    "where": ["Utterances", "read_from_share"],
    "fix": "Give rank 1 a local copy of the features too, instead of reading the shared drive.",
    "rank": 1,
}
WORLD_SIZE = 2
SPEAKERS = 32


def write(folder):
    rng = np.random.default_rng(0)
    for i in range(960):
        np.save(folder / f"{i:04}.npy", rng.normal(size=(40, 100)).astype(np.float32))


def read_from_share(path):
    time.sleep(0.004)
    return np.load(path)


class Utterances(Dataset):
    def __init__(self, root, staged):
        self.paths = sorted(root.glob("*.npy"))
        self.staged = staged

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        mels = np.load(path) if self.staged else read_from_share(path)
        return torch.from_numpy(mels - mels.mean(axis=1, keepdims=True)), index % SPEAKERS


def train(rank, root, store):
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # 127.0.0.1
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=WORLD_SIZE)
    torch.manual_seed(0)
    utterances = Utterances(root, staged=rank == 0 or kit.FIXED)
    sampler = DistributedSampler(utterances)
    loader = DataLoader(utterances, batch_size=16, sampler=sampler, num_workers=1)
    net = nn.Sequential(nn.Conv1d(40, 128, 5), nn.ReLU(), nn.Conv1d(128, SPEAKERS, 3))
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    dist.barrier()
    with kit.timed_loop() if rank == 0 else contextlib.nullcontext():
        sampler.set_epoch(0)
        for mels, speakers in loader:
            loss = nn.functional.cross_entropy(model(mels).mean(-1), speakers)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    dist.destroy_process_group()


def main():
    root = kit.data("speakers", write)
    with tempfile.TemporaryDirectory() as folder:
        store = f"file://{folder}/store"
        mp.start_processes(train, args=(root, store), nprocs=WORLD_SIZE, start_method="fork")


if __name__ == "__main__":
    main()
