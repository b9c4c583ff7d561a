"""The finished format: a row for each span, with the totals in the file's metadata."""

from __future__ import annotations

import contextlib
import json
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow.fs
import pyarrow.parquet as pq

from export.arrow import capture_of
from export.progress import with_progress
from instrument import Profile
from instrument.base.drafts import atomic, temporary_name
from instrument.base.urls import without_secrets
from instrument.profiles import StrPath
from instrument.reading.capture import Capture, Source
from instrument.reading.columns import BATCH_SCHEMA

FORMAT_VERSION = 1
VERSION_KEY, TOTALS_KEY = "pipespan.format_version", "pipespan.totals"

# Columns that count up or vary widely; the rest repeat, and suit a dictionary.
_DELTAS = ("span_id", "parent_id", "start_ns", "item", "step", "link_id")
_LEAVES = {"input_shapes": ".list.element.list.element", "stack": ".list.element"}
WRITER_OPTIONS: dict[str, Any] = {
    "compression": "zstd",
    "use_dictionary": [
        name + _LEAVES.get(name, "") for name in BATCH_SCHEMA.names if name not in _DELTAS
    ],
    "column_encoding": dict.fromkeys(_DELTAS, "DELTA_BINARY_PACKED"),
    "write_statistics": ["start_ns", "duration_ns", "stage_id", "step", "rank"],
    # With Arrow's schema stored, readers would get dictionaries where the file has plain text.
    "store_schema": False,
}


def is_uri(path: object) -> bool:
    return isinstance(path, str) and re.match(r"[a-zA-Z][\w+.-]+://", path) is not None


@contextlib.contextmanager
def hiding_secrets(path: object) -> Iterator[None]:
    """pyarrow's errors quote a URI whole."""
    try:
        yield
    except (OSError, ValueError) as error:
        if (text := without_secrets(str(error))) == str(error) or not is_uri(path):
            raise
        kind = type(error) if type(error).__module__ == "builtins" else ValueError
        raise kind(text) from None


def to_parquet(prof: Profile, path: StrPath | None = None) -> Path | str:
    """Write the profile, and return where: a Path, or the URI that was given.

    With no `path` it is a new file in the working directory. A directory that exists, a path that
    ends in "/", or a URI that does not end in ".parquet" becomes a dataset with a part for each
    process; all ranks may write to the same one.
    """
    capture = capture_of(prof)
    if path is None:
        path = Path(f"pipespan-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}.parquet")
        path = path.absolute()
    if is_uri(path):
        with hiding_secrets(path):
            _to_uri(capture, str(path))
        return str(path)
    if os.path.isdir(path) or os.fspath(path).endswith(("/", os.sep)):
        os.makedirs(path, exist_ok=True)
        for name, sources in _parts(capture):
            with atomic(os.path.join(path, name)) as file:
                _write(capture, sources, file)
    else:
        to_file(prof, path)
    return Path(path)


def to_file(prof: Profile, path: StrPath, mode: int = 0o666) -> None:
    capture = capture_of(prof)
    with atomic(path, mode) as file:
        _write(capture, capture.sources, file)


def _to_uri(capture: Capture, uri: str) -> None:
    filesystem, path = pyarrow.fs.FileSystem.from_uri(uri)
    if path.lower().endswith(".parquet") and (
        filesystem.get_file_info(path).type != pyarrow.fs.FileType.Directory
    ):
        folder, _, name = path.rpartition("/")
        parts = [(name, capture.sources)]
    else:
        folder, parts = path.rstrip("/"), list(_parts(capture))
        filesystem.create_dir(folder)
    for name, sources in parts:
        temporary = f"{folder}/{temporary_name(name)}"
        try:
            with filesystem.open_output_stream(temporary, compression=None) as file:
                _write(capture, sources, file)
            filesystem.move(temporary, f"{folder}/{name}")
        except BaseException:
            with contextlib.suppress(OSError):
                filesystem.delete_file(temporary)
            raise


def _parts(capture: Capture) -> Iterator[tuple[str, list[Source]]]:
    """A part's name comes from its journal, so writing again replaces it and ranks never clash."""
    if not capture.processes:
        yield "part-empty.parquet", []
    for source in capture.sources:
        for process in source.processes[:1]:
            rank = "" if process.rank is None else f"-rank{process.rank}"
            worker = "" if process.worker is None else f"-worker{process.worker}"
            yield f"part{rank}{worker}-{process.id:016x}.parquet", [source]


def _write(capture: Capture, sources: list[Source], file: Any) -> None:
    with pq.ParquetWriter(file, BATCH_SCHEMA, **WRITER_OPTIONS) as writer:
        for batch in with_progress(capture.batches(sources), Capture(sources).span_count):
            writer.write_batch(batch)
        # Last, as a live journal may overwrite spans meanwhile, and `dropped` must count them.
        stored = map(capture.span_ids.as_stored, Capture(sources).processes)
        processes = [process.to_json() for process in stored]
        totals = json.dumps({"processes": processes}, separators=(",", ":"))
        writer.add_key_value_metadata({VERSION_KEY: str(FORMAT_VERSION), TOTALS_KEY: totals})
