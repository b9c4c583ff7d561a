"""Stores a killed run of two processes, and its Parquet file, in the folder that is named."""

import subprocess
import sys
from pathlib import Path

import export
import instrument

PROGRAM = """
import contextlib, os, signal, types
os.uname = lambda: types.SimpleNamespace(nodename="host")
import instrument
from datapipes import IterableWrapper

def decode(item):
    return item

instrument.enable(directory="run", max_bytes=160_000)
numbers = IterableWrapper(range(2300))
list(numbers)
with instrument.tags(split="train"):
    for _ in IterableWrapper("abcdef").with_key(str).parallel_map(decode, 1, "process").batch(2):
        with instrument.record_function("step", "args"):
            pass
with contextlib.suppress(KeyError), instrument.record_function("failed"):
    raise KeyError
with instrument.record_function("killed"):
    os.kill(os.getpid(), signal.SIGKILL)
"""

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    subprocess.run([sys.executable, "-c", PROGRAM], cwd=folder)
    export.to_parquet(instrument.load(folder / "run"), folder / "run.parquet")
