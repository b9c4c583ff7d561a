"""Fine-tune a topic classifier on the opening tokens of long contracts."""

import kit

# isort: split
import collections
import os
import random
import string

import datasets
import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from torch.utils.data import DataLoader

TRUTH = {
    "cause": "stage",
    "where": ["TokenizingCollator"],
    "fix": "Cut each text to a safe number of characters before tokenizing and truncating it.",
}
MAX_TOKENS = 128
EPOCHS = 2
os.environ["TOKENIZERS_PARALLELISM"] = "false"


def write(folder):
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9))) for _ in range(4000)]
    texts = [" ".join(rng.choices(words, k=rng.randint(4500, 7500))) for _ in range(640)]
    counts = collections.Counter(" ".join(texts[:50]).split())
    pieces = ["[PAD]", "[UNK]", *string.ascii_lowercase]
    pieces += [f"##{letter}" for letter in string.ascii_lowercase]
    pieces += [word for word, _ in counts.most_common(2000)]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.WordPiece(vocab, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.save(str(folder / "tokenizer.json"))
    labels = [rng.randrange(12) for _ in texts]
    datasets.Dataset.from_dict({"text": texts, "label": labels}).save_to_disk(folder / "train")


class TokenizingCollator:
    def __init__(self, path):
        self.tokenizer = Tokenizer.from_file(str(path))

    def __call__(self, rows):
        texts = [row["text"] for row in rows]
        if kit.FIXED:
            texts = [text[: MAX_TOKENS * 12] for text in texts]
        ids = torch.tensor([self.tokenizer.encode(text).ids[:MAX_TOKENS] for text in texts])
        return {"input_ids": ids, "labels": torch.tensor([row["label"] for row in rows])}


def main():
    torch.manual_seed(0)
    datasets.disable_progress_bars()
    root = kit.data("contracts", write)
    loader = DataLoader(
        datasets.load_from_disk(root / "train"),
        batch_size=16,
        shuffle=True,
        num_workers=1,
        collate_fn=TokenizingCollator(root / "tokenizer.json"),
    )
    tokens = 0
    with kit.timed_loop():
        for _ in range(EPOCHS):
            for batch in loader:
                kit.gpu_step(8)
                tokens += batch["input_ids"].numel()
    print(f"trained on {tokens} tokens")


if __name__ == "__main__":
    main()
