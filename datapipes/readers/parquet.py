"""Reads Parquet files a row group at a time."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import Any

from datapipes import arguments, streams
from datapipes.base import IterDataPipe, functional_datapipe
from datapipes.readers import binary, text
from datapipes.readers.errors import FileFormatError
from instrument import set_key

_ROWS_CONVERTED_AT_ONCE = 1024


@functional_datapipe("read_parquet")
class ParquetReader(IterDataPipe[Any]):
    """Yields each row of each path or `(name, stream)` as a dict of its `columns`.

    >>> import io, pyarrow, pyarrow.parquet
    >>> table = pyarrow.table({"id": [1, 2], "text": ["a", "b"]})
    >>> pyarrow.parquet.write_table(table, file := io.BytesIO())
    >>> list(ParquetReader([("a.parquet", file)], columns=["text"]))
    [{'text': 'a'}, {'text': 'b'}]

    With `batch_size`, it yields `pyarrow.RecordBatch`es of that many rows, and a shorter one at
    the end of a file. A source that cannot seek is first copied to a temporary file.
    """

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

    def __iter__(self) -> Iterator[Any]:
        for item in self.source_datapipe:
            if isinstance(item, str | os.PathLike):
                item = os.fspath(item), open(item, "rb")  # noqa: SIM115
            name, stream = streams.named(item)
            try:
                for first, batch in self._batches(name, text.binary(name, stream)):
                    for number, row in enumerate(batch, first):
                        set_key(name, number)
                        yield row
            finally:
                streams.close(stream)

    def _batches(self, name: str, file: Any) -> Iterator[tuple[int, list[Any]]]:
        """Lists of items, each with the number of its first row."""
        import pyarrow
        import pyarrow.parquet

        file, place, first = binary.made_seekable(file), "footer", 1
        try:
            # Reading ahead would keep every row group in memory.
            reader = pyarrow.parquet.ParquetFile(
                file, pre_buffer=False, page_checksum_verification=True
            )
            self._check_columns(name, reader)
            place = "from row 1"
            size = self.batch_size or _ROWS_CONVERTED_AT_ONCE
            # pyarrow's own threads would call back into a Python file, even during exit.
            for batch in reader.iter_batches(size, columns=self.columns, use_threads=False):
                yield first, [batch] if self.batch_size else batch.to_pylist()
                first += batch.num_rows
                place = f"from row {first}"
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            if isinstance(error, MemoryError) or getattr(error, "errno", None):
                raise
            cause = f"not readable as Parquet ({str(error).strip()})"
            raise FileFormatError.at(name, place, cause) from error

    def _check_columns(self, name: str, reader: Any) -> None:
        """pyarrow passes over a column that the file lacks."""
        names, schema = reader.schema_arrow.names, reader.schema
        for column in self.columns or ():
            leaves = (f"{schema.column(index).path}." for index in range(len(schema)))
            if column not in names and not any(leaf.startswith(f"{column}.") for leaf in leaves):
                raise FileFormatError.at(name, None, f"no column {column!r} among {names}")
