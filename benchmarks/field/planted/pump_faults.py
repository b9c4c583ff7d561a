"""Detect pump faults in telemetry. Faults are rare, and most fields seldom change."""

import kit
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

TRUTH = {"cause": None, "where": [], "fix": None}
WINDOW = 32


def write(folder):
    rng = np.random.default_rng(0)
    for day in range(8):
        pressure = rng.integers(0, 4, (256, WINDOW)).astype(np.float32)
        pressure[rng.random(256) < 0.6] = 0  # an idle pump reads zero
        fault = (rng.random(256) < 0.005).astype(np.int64)
        np.savez(folder / f"day{day}.npz", pressure=pressure, fault=fault)


class Telemetry(IterableDataset):
    def __init__(self, folder):
        self.days = sorted(folder.glob("*.npz"))

    def __iter__(self):
        worker = get_worker_info()
        days = self.days[worker.id :: worker.num_workers] if worker else self.days
        for path in days:
            with np.load(path) as day:
                pressures, faults = day["pressure"], day["fault"]
            for pressure, fault in zip(pressures, faults, strict=True):
                yield {
                    "fault": int(fault),
                    "mask": np.ones(WINDOW, np.float32),
                    "pressure": pressure / 3,
                    "site": "north",
                }


def main():
    torch.manual_seed(0)
    dataset = Telemetry(kit.data("inside_pump_faults", write))
    loader = DataLoader(dataset, batch_size=64, num_workers=2)
    model = nn.Sequential(nn.Linear(WINDOW, 32), nn.ReLU(), nn.Linear(32, 2))
    criterion = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 20.0]))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with kit.timed_loop():
        for _ in range(1):
            for batch in loader:
                loss = criterion(model(batch["pressure"] * batch["mask"]), batch["fault"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                kit.gpu_step(85)


if __name__ == "__main__":
    main()
