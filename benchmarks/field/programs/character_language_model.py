"""Train a small character-level transformer on the CPU from a memory-mapped corpus."""

import kit

# isort: split
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

TRUTH = {"cause": None, "where": [], "fix": None}
VOCABULARY = 96
CONTEXT = 64
WIDTH = 128
BLOCKS = 560


def write(folder):
    rng = np.random.default_rng(0)
    (rng.zipf(1.3, BLOCKS * CONTEXT + 1) % VOCABULARY).astype(np.uint8).tofile(folder / "train.bin")


class Blocks(Dataset):
    def __init__(self, path):
        self.text = np.memmap(path, np.uint8, mode="r")

    def __len__(self):
        return (len(self.text) - 1) // CONTEXT

    def __getitem__(self, index):
        start = index * CONTEXT
        return torch.from_numpy(self.text[start : start + CONTEXT + 1].astype(np.int64))


class CharModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.position = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 3)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(CONTEXT))

    def forward(self, text):
        return self.head(self.layers(self.embed(text) + self.position, self.mask, is_causal=True))


def main():
    torch.manual_seed(0)
    blocks = Blocks(kit.data("characters", write) / "train.bin")
    loader = DataLoader(blocks, batch_size=16, shuffle=True)
    model = CharModel()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    with kit.timed_loop():
        for text in loader:
            logits = model(text[:, :-1])
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    print(f"final loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
