"""A profile for use outside the process: Arrow, Parquet, Chrome traces, HTML and flame graphs."""

from export.arrow import to_arrow
from export.chrome_trace import to_chrome_trace
from export.folded import to_folded
from export.html import to_html
from export.parquet_reader import read_parquet
from export.parquet_writer import to_parquet

__all__ = ["read_parquet", "to_arrow", "to_chrome_trace", "to_folded", "to_html", "to_parquet"]
