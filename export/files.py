"""Writing a file so that it appears whole or not at all."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import pyarrow as pa
from tqdm import tqdm

StrPath = str | os.PathLike[str]
SECONDS_BEFORE_A_BAR = 1.0


def temporary_name(name: str) -> str:
    """Readers of a dataset directory pass over names that begin with a dot."""
    return f".{name[:100]}.{os.urandom(4).hex()}.tmp"


@contextlib.contextmanager
def atomic(path: StrPath) -> Iterator[BinaryIO]:
    """A binary file that takes the name `path` once the block has succeeded."""
    target = os.path.realpath(path)
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or device must not be replaced
        with open(path, "wb") as file:
            yield file
        return
    folder, name = os.path.split(target)
    temporary = os.path.join(folder, temporary_name(name))
    try:
        with open(temporary, "xb") as file:
            yield file
        os.replace(temporary, target)
    except OSError as error:
        if error.filename == temporary:
            error.filename = os.fspath(path)
        raise
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)


def with_progress(batches: Iterable[pa.RecordBatch], total: int) -> Iterator[pa.RecordBatch]:
    """`batches`, with a bar if they take long and stderr is a terminal."""
    options = {"unit": " spans", "unit_scale": True, "leave": False, "disable": None}
    with tqdm(desc="exporting", total=total, delay=SECONDS_BEFORE_A_BAR, **options) as bar:  # type: ignore[call-overload]
        for batch in batches:
            yield batch
            bar.update(batch.num_rows)
