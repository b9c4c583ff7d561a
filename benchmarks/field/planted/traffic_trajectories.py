"""Trains a motion forecaster on road scenes that hold a varying number of vehicles and lanes."""

import kit

# isort: split
import pickle

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

TRUTH = {
    "cause": "transfer",
    "where": [],
    "fix": "Joins each field into one tensor in the worker, instead of sending many tiny tensors.",
}
SCENES = 204


def write(folder):
    rng = np.random.default_rng(0)

    def paths(count, shortest, longest):
        lengths = rng.integers(shortest, longest, count)
        return [rng.normal(size=(n, 2)).cumsum(0).astype("float32") for n in lengths]

    for i in range(SCENES):
        cars = rng.integers(3, 8)
        scene = {"past": paths(cars, 5, 20), "future": paths(cars, 20, 30)}
        scene["lanes"] = paths(rng.integers(4, 9), 10, 40)
        (folder / f"{i:05d}.pkl").write_bytes(pickle.dumps(scene))


class Scenes(Dataset):
    def __init__(self, root):
        self.files = sorted(root.glob("*.pkl"))

    def __len__(self):
        return len(self.files)

    def __getitem__(self, i):
        scene = pickle.loads(self.files[i].read_bytes())
        origin = scene["past"][0][-1]
        return {key: [torch.from_numpy(p - origin) for p in scene[key]] for key in scene}


def pack(scenes):
    packed = {}
    for key in scenes[0]:
        packed[key] = pad_sequence([p for scene in scenes for p in scene[key]], batch_first=True)
    packed["counts"] = torch.tensor([(len(s["past"]), len(s["lanes"])) for s in scenes])
    return packed


def collate(scenes):
    return pack(scenes) if kit.FIXED else scenes


def train_step(batch):
    if isinstance(batch, list):
        batch = pack(batch)
    kit.gpu_step(15)
    return batch["future"].norm(dim=-1).mean().item()


if __name__ == "__main__":
    torch.manual_seed(0)
    scenes = Scenes(kit.data("unseen-scenes", write))
    loader = DataLoader(scenes, batch_size=6, shuffle=True, num_workers=2, collate_fn=collate)
    with kit.timed_loop():
        errors = [train_step(batch) for batch in loader]
    print(f"displacement {np.mean(errors):.2f}")
