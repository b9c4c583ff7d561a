"""Parquet files back into a Profile. Only their metadata is read until spans are asked for."""

from __future__ import annotations

import contextlib
import errno
import json
import os
from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq

from export.parquet_writer import FORMAT_VERSION, TOTALS_KEY, VERSION_KEY, hiding_secrets, is_uri
from instrument import Profile
from instrument.base.warning import warn
from instrument.profiles import StrPath
from instrument.reading.capture import Capture, rename_stages
from instrument.reading.catalog import Catalog
from instrument.reading.columns import BATCH_SCHEMA
from instrument.reading.stored_json import expect
from instrument.reading.totals import Process

_BATCH_ROWS = 1 << 17
_ANY_SIZE = {"thrift_string_size_limit": 2**31 - 1}  # the totals of thousands of processes
_DICTIONARIES = [field.name for field in BATCH_SCHEMA if pa.types.is_dictionary(field.type)]
_NEVER_NULL = ("span_id", "name", "scope", "start_ns", "duration_ns", "outcome", "pid", "tid")


def read_parquet(path: StrPath | Iterable[StrPath], *more: StrPath) -> Profile:
    """One profile from files, dataset directories and URIs that `to_parquet` wrote.

    A process that appears in several of them counts once. The files must stay in place for as
    long as the profile's spans are needed.
    """
    given = [*([path] if isinstance(path, str | os.PathLike) else path), *more]
    if not given:
        raise ValueError("path names no file")
    sources = []
    seen: set[int] = set()
    parts: list[_Part] = []
    for each in given:
        with hiding_secrets(each):
            parts += _parts(each)
    for part in sorted(parts, key=_fullest_first):
        ids = {process.id for process in part.processes}
        if ids & seen and not ids <= seen:
            raise ValueError(f"{part.path} repeats some processes of the other files, but not all")
        if not ids & seen:
            sources.append(part)
            seen |= ids
    return Profile.from_capture(Capture(sources))


def _fullest_first(part: _Part) -> tuple[int, int]:
    spans = sum(site.totals.spans for process in part.processes for site in process.sites)
    return -len(part.processes), -spans


def _parts(path: StrPath) -> Iterator[_Part]:
    if is_uri(path):
        filesystem, root = pyarrow.fs.FileSystem.from_uri(path)
    else:
        filesystem, root = pyarrow.fs.LocalFileSystem(), os.path.abspath(path)
    kind = filesystem.get_file_info(root).type
    if kind == pyarrow.fs.FileType.NotFound:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))
    if kind != pyarrow.fs.FileType.Directory:
        yield _Part(filesystem, root)
        return
    files = [
        info.path
        for info in filesystem.get_file_info(pyarrow.fs.FileSelector(root, recursive=True))
        if info.is_file and info.extension.lower() == "parquet" and info.base_name[0] not in "._"
    ]
    failures = []
    for file in sorted(files):
        try:
            yield _Part(filesystem, file)
        except ValueError as error:
            failures.append(error)
    if len(failures) == len(files):
        raise failures[0] if failures else ValueError(f"{os.fspath(path)} has no Parquet file")
    for failure in failures:
        warn(f"{failure}; it is skipped")


class _Part:
    def __init__(self, filesystem: pyarrow.fs.FileSystem, path: str) -> None:
        self._filesystem, self.path = filesystem, path
        with self._opened() as file:
            metadata = file.metadata.metadata or {}
            version = metadata.get(VERSION_KEY.encode())
            if version is None:
                raise ValueError("pipespan did not write it")
            if int(version) > FORMAT_VERSION:
                raise ValueError(
                    f"its format version {int(version)} is newer than {FORMAT_VERSION}; "
                    "upgrade pipespan"
                )
            self._totals_hash = hash(text := metadata.get(TOTALS_KEY.encode(), b""))
            totals = expect(json.loads(text), dict, "its metadata")
            stored = expect(totals.get("processes"), list, "processes")
            self.processes = [Process.from_json(process) for process in stored]

    @contextlib.contextmanager
    def _opened(self) -> Iterator[pq.ParquetFile]:
        with self._filesystem.open_input_file(self.path) as source:
            try:
                names = pq.ParquetFile(source, **_ANY_SIZE).metadata.schema.names
                labels = [name for name in _DICTIONARIES if name in names]
                yield pq.ParquetFile(source, read_dictionary=labels, pre_buffer=False, **_ANY_SIZE)
            except (OSError, ValueError, KeyError, RecursionError, pa.ArrowException) as error:
                reason = " ".join(str(error).split())
                raise ValueError(f"{self.path} cannot be read as a profile: {reason}") from error

    def batches(self, catalog: Catalog) -> Iterator[pa.RecordBatch]:
        with self._opened() as file:
            if hash((file.metadata.metadata or {}).get(TOTALS_KEY.encode())) != self._totals_hash:
                raise ValueError("it has been replaced since it was opened")
            for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
                batch = batch.select(BATCH_SCHEMA.names).cast(BATCH_SCHEMA)
                batch.validate(full=True)
                if any(batch[name].null_count for name in _NEVER_NULL):
                    raise ValueError("a span lacks its id, name, time or thread")
                yield rename_stages(batch, catalog)
