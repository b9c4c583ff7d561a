"""A language model's data: compressed JSONL shards, a weighted mix, a tokenizer and packing.

With no arguments it makes a corpus from Python's standard library, starts a job, kills that with
SIGKILL, starts it again from its checkpoint, and compares the batches with an unbroken run's.
It needs torch, torchdata and transformers, and downloads GPT-2's tokenizer.
"""

from __future__ import annotations

import argparse
import functools
import gzip
import hashlib
import json
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import instrument
from datapipes import FileLister, IterDataPipe, SampleMultiplexer

WEIGHTS = {"code": 0.7, "comments": 0.3}
SHARDS, ROW, BATCH, CHECKPOINT_EVERY = 6, 256, 8, 10


def write_corpus(folder: Path) -> None:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    for shard in range(SHARDS):
        texts = [path.read_text(errors="replace") for path in files[shard::SHARDS]]
        parts = [part for text in texts for part in text.split("\n\n\n")]
        for name in WEIGHTS:
            with gzip.open(folder / f"{name}-{shard}.jsonl.gz", "wt", compresslevel=1) as file:
                for part in parts:
                    lines = [s for s in part.split("\n") if ("#" in s) == (name == "comments")]
                    print(json.dumps({"text": "\n".join(lines)}), file=file)


def tokenize(tokenizer: Any, record: dict[str, str]) -> list[int]:
    return tokenizer.encode(record["text"], verbose=False)


def batches(folder: Path) -> IterDataPipe[Any]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")

    def documents(name: str) -> IterDataPipe[Any]:
        shards = FileLister(folder, f"{name}-*.jsonl.gz").shuffle(seed=0).sharding_filter()
        return shards.open_files("b").decompress().parse_jsonl().cycle()

    mix = SampleMultiplexer({documents(name): weight for name, weight in WEIGHTS.items()}, seed=0)
    tokens = mix.shuffle(buffer_size=200, seed=0).map(functools.partial(tokenize, tokenizer))
    rows = tokens.pack(ROW, separator=tokenizer.eos_token_id)
    return rows.batch(BATCH).map(torch.tensor)


def train(folder: Path, checkpoint: Path, steps: int) -> None:
    loader = StatefulDataLoader(batches(folder), batch_size=None, num_workers=2)
    done = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        loader.load_state_dict(saved["loader"])
        done = saved["step"]
    with instrument.profile() as prof:
        for step, batch in zip(range(done + 1, steps + 1), loader, strict=False):
            time.sleep(0.01)  # the training step
            if step % CHECKPOINT_EVERY == 0:
                torch.save({"loader": loader.state_dict(), "step": step}, f"{checkpoint}.new")
                os.replace(f"{checkpoint}.new", checkpoint)
            print("step", step, hashlib.sha256(batch.numpy()).hexdigest(), flush=True)
    print(prof.report(), file=sys.stderr)


def job(folder: Path, name: str, steps: int, kill_at: int | None = None) -> dict[int, str]:
    command = [sys.executable, __file__, "--train", folder, folder / name, f"--steps={steps}"]
    shown = None if name == "resumed.pt" else subprocess.DEVNULL
    digests = {}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=shown, text=True, start_new_session=True
    ) as process:
        for line in process.stdout or ():
            _, step, digests[int(step)] = line.split()
            if int(step) == kill_at:
                os.killpg(process.pid, signal.SIGKILL)
                return digests
    if process.returncode:
        sys.exit("the job failed")
    return digests


def demonstrate(steps: int) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        write_corpus(folder := Path(temporary))
        before = job(folder, "resumed.pt", steps, kill_at=steps // 3)
        after = job(folder, "resumed.pt", steps)
        print(f"Killed after step {max(before)}, and resumed with step {min(after)}.")
        if before | after != job(folder, "unbroken.pt", steps):
            sys.exit("The batches differ from an unbroken run's.")
        print(f"All {steps} batches are those of an unbroken run.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", nargs=2, type=Path, metavar=("CORPUS", "CHECKPOINT"))
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    if arguments.train:
        train(*arguments.train, arguments.steps)
    else:
        demonstrate(arguments.steps)
