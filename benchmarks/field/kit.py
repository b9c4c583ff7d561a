"""What the field programs share. It knows nothing of the profiler."""

import contextlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

FIXED = "--fix" in sys.argv

for name in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
    os.environ[name] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"):
    os.environ[name] = "1"

DATA = Path(os.environ.get("FIELD_DATA") or Path(tempfile.gettempdir(), "pipespan-field"))


def data(name: str, write: Callable[[Path], object]) -> Path:
    """A folder that `write` has filled. It is made once, and kept for later runs."""
    folder = DATA / name
    if not folder.exists():
        draft = DATA / f"{name}.{os.getpid()}"
        draft.mkdir(parents=True)
        write(draft)
        try:
            draft.rename(folder)
        except OSError:  # another rank was first
            shutil.rmtree(draft)
    return folder


def gpu_step(ms: float) -> None:
    """Stands in for a step on an accelerator, during which the CPU is free."""
    time.sleep(ms / 1000)


@contextlib.contextmanager
def timed_loop() -> Iterator[None]:
    """Goes around all epochs. The benchmark reads the line that it prints."""
    start = time.perf_counter()
    yield
    print(f"LOOP {time.perf_counter() - start:.4f}", flush=True)
