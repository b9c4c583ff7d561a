"""A profile for use outside the process: Arrow, Parquet, Chrome traces, HTML and flame graphs."""

from export.arrow import to_arrow
from export.parquet_reader import read_parquet
from export.parquet_writer import to_parquet

__all__ = ["read_parquet", "to_arrow", "to_parquet"]
