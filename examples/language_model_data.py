"""A language model's data: compressed JSONL shards, a mix by tokens, and packing.

With no arguments it makes a corpus from Python's standard library, starts a job on two ranks, and
kills that with SIGKILL. Three ranks then finish the epoch, and each token must have come once.
It needs torch and tokenizers, and downloads GPT-2's tokenizer.
"""

from __future__ import annotations

import argparse
import functools
import gzip
import json
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

import instrument
from datapipes import FileLister, IterDataPipe, SampleMultiplexer

WEIGHTS = {"code": 0.7, "comments": 0.3}
SHARDS, ROW, BATCH, CHECKPOINT_EVERY, KILLED_AT = 8, 256, 8, 10, 25
END, PAD = 50256, -1


def write_corpus(folder: Path, count: int) -> None:
    Tokenizer.from_pretrained("openai-community/gpt2").save(str(folder / "tokenizer.json"))
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:count]
    for shard in range(SHARDS):
        texts = [path.read_text(errors="replace") for path in files[shard::SHARDS]]
        parts = [part for text in texts for part in text.split("\n\n\n")]
        for name in WEIGHTS:
            with gzip.open(folder / f"{name}-{shard}.jsonl.gz", "wt", compresslevel=1) as file:
                for part in parts:
                    lines = [s for s in part.split("\n") if ("#" in s) == (name == "comments")]
                    print(json.dumps({"text": "\n".join(lines)}), file=file)


def tokenize(tokenizer: Tokenizer, record: dict[str, str]) -> list[int]:
    return tokenizer.encode(record["text"]).ids


def rows(folder: Path) -> IterDataPipe[Any]:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def documents(name: str) -> IterDataPipe[Any]:
        shards = FileLister(folder, f"{name}-*.jsonl.gz").shuffle().sharding_filter()
        records = shards.open_files("b").decompress().parse_jsonl()
        return records.map(functools.partial(tokenize, tokenizer))

    mix = SampleMultiplexer({documents(name): share for name, share in WEIGHTS.items()}, size=len)
    return mix.pack(ROW, separator=END, pad=PAD).shuffle(buffer_size=32)


def train(folder: Path, rank: int, ranks: int) -> None:
    import torch

    from datapipes import DataLoader, JobState

    meeting = f"file://{folder}/meeting-of-{ranks}"
    torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=ranks)
    loader = DataLoader(rows(folder), BATCH, collate_fn=torch.tensor, seed=0, uneven="pad")
    checkpoint, done = folder / "checkpoint.pt", 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        loader.load_state_dict(saved["loader"])
        done = saved["step"]
    with instrument.profile() as prof, open(folder / f"{ranks}-{rank}.log", "w") as log:
        for step, (batch, weight) in enumerate(loader, done + 1):
            time.sleep(0.01)  # the training step, whose loss is multiplied by `weight`
            print(json.dumps([step, batch.flatten().tolist() * int(weight)]), file=log, flush=True)
            if step % CHECKPOINT_EVERY == 0:
                state = {"loader": JobState(loader).state_dict(), "step": step}
                if rank == 0:
                    torch.save(state, f"{checkpoint}.new")
                    os.replace(f"{checkpoint}.new", checkpoint)
            if step == KILLED_AT and not done:
                torch.distributed.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
    if rank == 0:
        print(prof.report(), file=sys.stderr)
    torch.distributed.destroy_process_group()


def job(folder: Path, ranks: int) -> list[Any]:
    """Each rank's steps with their tokens."""
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, __file__, "--train", str(folder)]
    started = [
        subprocess.Popen([*command, str(rank), str(ranks)], env=os.environ | loopback)
        for rank in range(ranks)
    ]
    for process in started:
        process.wait()
    logs = (path.read_text() for path in folder.glob(f"{ranks}-*.log"))
    return [json.loads(line) for log in logs for line in log.splitlines()]


def demonstrate(files: int) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        write_corpus(folder := Path(temporary), files)
        before, after = job(folder, 2), job(folder, 3)
        expected = Counter(token for row in rows(folder) for token in row if token != PAD)
    first = min(step for step, _ in after)
    print(f"Two ranks were killed after step {max(before)[0]}, and three went on with {first}.")
    steps = [each for each in before if each[0] < first] + after
    if Counter(token for _, tokens in steps for token in tokens if token != PAD) != expected:
        sys.exit("Some tokens were lost or repeated.")
    print(f"Each of the {expected.total():,} tokens came once.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", nargs=3, metavar=("FOLDER", "RANK", "RANKS"))
    parser.add_argument("--files", type=int, default=40)
    arguments = parser.parse_args()
    if arguments.train:
        train(Path(arguments.train[0]), *map(int, arguments.train[1:]))
    else:
        demonstrate(arguments.files)
