"""Reads Parquet files a row group at a time."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable, Iterator
from typing import Any

from _native.system.errors import pass_on_interrupt
from datapipes.bases.classes import Resumable, functional_datapipe
from datapipes.core import arguments, streams
from datapipes.readers import binary, text
from datapipes.readers.errors import FileFormatError
from datapipes.resuming.expanding import Spot, reading
from datapipes.resuming.place import Place
from instrument import set_key
from instrument.base.urls import without_secrets

_ROWS_CONVERTED_AT_ONCE = 1024


@functional_datapipe("read_parquet")
class ParquetReader(Resumable[Any]):
    """Yields each row of each path or `(name, stream)` as a dict of its `columns`.

    >>> import io, pyarrow, pyarrow.parquet
    >>> table = pyarrow.table({"id": [1, 2], "text": ["a", "b"]})
    >>> pyarrow.parquet.write_table(table, file := io.BytesIO())
    >>> list(ParquetReader([("a.parquet", file)], columns=["text"]))
    [{'text': 'a'}, {'text': 'b'}]

    With `batch_size`, it yields `pyarrow.RecordBatch`es of that many rows, and a shorter one at
    the end of a file. A source that cannot seek is first copied to a temporary file.

    The file is read one row group at a time.
    """

    _takes_any_items = _holds_items = True
    _yields = "records"

    def __init__(
        self,
        source_datapipe: Iterable[Any],
        columns: Iterable[str] | None = None,
        batch_size: int | None = None,
    ) -> None:
        self.source_datapipe = arguments.iterable("source_datapipe", source_datapipe)
        self.columns = None if columns is None else list(arguments.iterable("columns", columns))
        if isinstance(columns, str) or not all(isinstance(c, str) for c in self.columns or ()):
            raise TypeError(f"columns must be a list of names, not {columns!r}")
        self.batch_size = None if batch_size is None else arguments.count("batch_size", batch_size)

    def _open_pass(self, at: Place) -> Iterator[Any]:
        return reading(at, self.source_datapipe, self._read)

    def _read(self, item: Any, spot: Spot) -> Iterator[Any]:
        if isinstance(item, str | os.PathLike):
            item = os.fspath(item), open(item, "rb")  # noqa: SIM115
        name, stream = streams.named(item)
        try:
            done = spot.open(name, stream) or 0
            for before, batch in self._batches(name, text.binary(name, stream), done):
                spot.note(before)
                for number, row in enumerate(batch, before + 1):
                    set_key(name, number)
                    yield row
        finally:
            streams.close(stream)

    def _batches(self, name: str, file: Any, done: int) -> Iterator[tuple[int, list[Any]]]:
        """Lists of the items after `done` rows, each with the number of rows before it."""
        import pyarrow.parquet

        file, place = binary.made_seekable(file), "footer"
        try:
            # Reading ahead would keep every row group in memory.
            reader = pyarrow.parquet.ParquetFile(
                file, pre_buffer=False, page_checksum_verification=True
            )
            self._check_columns(name, reader)
            groups, before = self._groups_from(reader.metadata, done)
            place, size = f"from row {before + 1}", self.batch_size or _ROWS_CONVERTED_AT_ONCE
            # pyarrow's own threads would call back into a Python file, even during exit.
            for batch in reader.iter_batches(size, groups, self.columns, use_threads=False):
                if before + batch.num_rows > done:
                    rest = batch.slice(done - before) if done > before else batch
                    yield max(before, done), [rest] if self.batch_size else rest.to_pylist()
                before += batch.num_rows
                place = f"from row {before + 1}"
        except Exception as error:  # also where a value has no Python type, as the year 10000
            pass_on_interrupt(error)
            of_source = isinstance(error, OSError) and type(error) is not OSError
            if of_source or type(error) in (MemoryError, FileFormatError):
                raise
            if getattr(error, "errno", None) not in (None, errno.EINVAL):
                raise OSError(error.errno, error.strerror, without_secrets(name)) from error  # type: ignore[attr-defined]
            cause = f"not readable as Parquet ({str(error).strip() or type(error).__name__})"
            raise FileFormatError.at(name, place, cause) from error

    def _groups_from(self, metadata: Any, done: int) -> tuple[list[int] | None, int]:
        """The row groups to read, and the rows before them. Batches must be cut where they were."""
        first = before = rows = 0
        for number in range(metadata.num_row_groups if done else 0):
            if rows <= done and rows % (self.batch_size or 1) == 0:
                first, before = number, rows
            rows += metadata.row_group(number).num_rows
        return list(range(first, metadata.num_row_groups)) if first else None, before

    def _check_columns(self, name: str, reader: Any) -> None:
        """pyarrow passes over a column that the file lacks."""
        names, schema = reader.schema_arrow.names, reader.schema
        wanted = [column for column in names if self.columns is None or column in self.columns]
        if self.batch_size is None and len(set(wanted)) < len(wanted):
            twice = next(column for column in wanted if wanted.count(column) > 1)
            cause = f"two columns are named {twice!r}, so one would be lost. Pass batch_size="
            raise FileFormatError.at(name, None, cause)
        for column in self.columns or ():
            leaves = (f"{schema.column(index).path}." for index in range(len(schema)))
            if column not in names and not any(leaf.startswith(f"{column}.") for leaf in leaves):
                raise FileFormatError.at(name, None, f"no column {column!r} among {names}")
