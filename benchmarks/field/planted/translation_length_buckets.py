"""Train a translation model, resumably, on batches of sentences of similar length."""

import kit

# isort: split
import random

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, Sampler
from torchdata.stateful_dataloader import StatefulDataLoader

TRUTH = {
    "cause": "sampler",
    "where": ["SimilarLengthBatches"],
    "fix": "Sort by length once and slice, instead of sorting all unused sentences for each batch.",
}
SENTENCES = 120_000
STEPS = 50


def write(folder):
    rng = np.random.default_rng(0)
    offsets = np.concatenate([[0], rng.integers(5, 60, SENTENCES).cumsum()])
    np.save(folder / "offsets.npy", offsets)
    np.save(folder / "tokens.npy", rng.integers(1, 30_000, offsets[-1], dtype=np.int16))


class Sentences(Dataset):
    def __init__(self, root):
        self.offsets = np.load(root / "offsets.npy")
        self.tokens = np.load(root / "tokens.npy", mmap_mode="r")

    def __len__(self):
        return len(self.offsets) - 1

    def __getitem__(self, index):
        start, end = self.offsets[index : index + 2]
        return torch.from_numpy(self.tokens[start:end].astype(np.int64))


class SimilarLengthBatches(Sampler):
    def __init__(self, lengths, batch_size):
        self.lengths, self.batch_size = lengths, batch_size

    def __len__(self):
        return STEPS

    def __iter__(self):
        rng = random.Random(0)
        unused = list(range(len(self.lengths)))
        if kit.FIXED:
            unused.sort(key=self.lengths.__getitem__)
            for start in rng.sample(range(0, len(unused), self.batch_size), STEPS):
                yield unused[start : start + self.batch_size]
            return
        for _ in range(STEPS):
            anchor = self.lengths[rng.choice(unused)]
            unused.sort(key=lambda i, anchor=anchor: abs(self.lengths[i] - anchor))
            batch, unused = unused[: self.batch_size], unused[self.batch_size :]
            yield batch


def pad(sentences):
    return pad_sequence(sentences, batch_first=True)


def main():
    sentences = Sentences(kit.data("translation", write))
    batches = SimilarLengthBatches(np.diff(sentences.offsets).tolist(), batch_size=32)
    loader = StatefulDataLoader(sentences, batch_sampler=batches, collate_fn=pad, num_workers=1)
    checkpoint = {}
    with kit.timed_loop():
        for step, _tokens in enumerate(loader, 1):
            kit.gpu_step(12)
            if step % 25 == 0:
                checkpoint.update(step=step, loader=loader.state_dict())
    print(f"last checkpoint at step {checkpoint['step']}")


if __name__ == "__main__":
    main()
