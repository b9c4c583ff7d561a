"""The tallies that advice rests on. A DataLoader keeps them under its start."""

from __future__ import annotations

from typing import NamedTuple

SPEEDS, LIMITS, FETCHED = "speeds", "limits", "fetched"
STORAGE = "storage"  # the batches that were weighed, and the bytes of their tensors' storages
BURST = "burst"  # how many batches the loop takes at once, as under gradient accumulation
SETTING = "setting"  # its note is a key of `LIBRARIES`, or where the program sets `num_workers`
# This and a kind begin a name. The note says what was seen, mostly as a path in the dataset.
# docs/diagnosis.md lists what each kind rules out.
OBSTACLE = "obstacle:"
# Keywords with their defaults. Each is an obstacle where it was given.
FOR_WORKERS_ONLY = {"prefetch_factor": None, "multiprocessing_context": None, "timeout": 0}

# By a part of a file's name: what a library that builds the DataLoader calls its keywords.
LIBRARIES = {
    "/transformers/trainer.py": (
        "TrainingArguments({})",
        {k: f"dataloader_{k}" for k in ("num_workers", "persistent_workers", "prefetch_factor")},
    ),
    "/transformers/pipelines/": ("pipeline(..., {})", {"num_workers": "num_workers"}),
    "/ultralytics/": (
        "{} (which ultralytics ignores when it trains on the CPU)",
        {"num_workers": "workers"},
    ),
    "/timm/data/loader.py": (
        "create_loader({})",
        {k: k for k in ("num_workers", "persistent_workers")},
    ),
    "/skorch/": (
        "{} (or iterator_valid__ for validation)",
        {"num_workers": "iterator_train__num_workers"},
    ),
}


class Speeds(NamedTuple):
    """Of the machine, in CPU time. The defaults are a cloud machine's, for a run without them."""

    handover_ns: int = 160_000  # of one descriptor
    shared_mb_ns: int = 1_200_000  # to fill a MiB of shared memory
    piped_mb_ns: int = 3_500_000
    objects_ns: int = 45_000  # to pickle and unpickle a thousand numbers


class Limits(NamedTuple):
    """Before any worker started. 0 stands for no known limit."""

    shared_bytes: int = 0  # free in /dev/shm
    descriptors: int = 0


class Fetched(NamedTuple):
    """Sums over a few fetches, with the samples as `collate_fn` got them."""

    fetches: int = 0
    samples: int = 0
    fetch_ns: int = 0
    sample_bytes: int = 0
    numbers: int = 0  # Python's own, in lists
    read_bytes: int = 0  # from files and sockets
    dropped_bytes: int = 0  # of the arrays that the samples were views of, and that were then freed
    decoded_pixels: int = 0
    decoding_ns: int = 0
    kept_pixels: int = 0
