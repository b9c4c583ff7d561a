"""Pretrains a masked language model on a local text corpus with a home-made tokenizer."""

import kit

# isort: split
import json
import random
import string

import datasets
import torch
from torch.utils.data import DataLoader

TRUTH = {
    "cause": "stage",
    "where": ["MaskingCollator", "corrupt", "WordTokenizer", "get_vocab"],
    "fix": "Keeps the vocabulary's size, instead of building the vocabulary for each random token.",
}
PAD, MASK, UNK = 0, 1, 2


def write(folder):
    rng = random.Random(0)
    words = sorted({"".join(rng.choices(string.ascii_lowercase, k=7)) for _ in range(50_000)})
    lines = [" ".join(rng.choices(words, k=rng.randint(25, 60))) for _ in range(896)]
    (folder / "vocab.json").write_text(json.dumps({w: i for i, w in enumerate(words, 3)}))
    datasets.Dataset.from_dict({"text": lines}).save_to_disk(str(folder / "corpus"))


class WordTokenizer:
    def __init__(self, path):
        self.special = {"[PAD]": PAD, "[MASK]": MASK, "[UNK]": UNK}
        self.words = json.loads(path.read_text())

    def get_vocab(self):
        return {**self.special, **self.words}

    def __call__(self, rows, length=64):
        ids = [[self.words.get(w, UNK) for w in text.split()[:length]] for text in rows["text"]]
        return {"input_ids": [row + [PAD] * (length - len(row)) for row in ids]}


class MaskingCollator:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.size = len(tokenizer.get_vocab())

    def corrupt(self, token):
        draw = random.random()
        if draw < 0.8:
            return MASK
        if draw < 0.9:
            return random.randrange(self.size if kit.FIXED else len(self.tokenizer.get_vocab()))
        return token

    def __call__(self, rows):
        ids = torch.tensor([row["input_ids"] for row in rows])
        chosen = (torch.rand(ids.shape) < 0.15) & (ids != PAD)
        labels = ids.masked_fill(~chosen, -100)
        ids[chosen] = torch.tensor([self.corrupt(t) for t in ids[chosen].tolist()])
        return {"input_ids": ids, "labels": labels}


if __name__ == "__main__":
    random.seed(0)
    torch.manual_seed(0)
    root = kit.data("unseen-mlm", write)
    tokenizer = WordTokenizer(root / "vocab.json")
    corpus = datasets.load_from_disk(str(root / "corpus")).with_transform(tokenizer)
    loader = DataLoader(corpus, batch_size=16, shuffle=True, collate_fn=MaskingCollator(tokenizer))
    masked = 0
    with kit.timed_loop():
        for batch in loader:
            masked += int((batch["labels"] >= 0).sum())
            kit.gpu_step(15)
    print(f"trained on {masked} masked tokens")
