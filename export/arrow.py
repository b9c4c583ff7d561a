"""The span table in memory."""

from __future__ import annotations

import pyarrow as pa

from instrument import Profile
from instrument.reading.capture import Capture
from instrument.reading.columns import SCHEMA


def capture_of(prof: Profile) -> Capture:
    if not isinstance(prof, Profile):
        raise TypeError(f"prof must be a Profile, not {type(prof).__name__}")
    return prof.capture()


def to_arrow(prof: Profile) -> pa.Table:
    """A row for each span, with the columns of docs/formats.md, each process's in order of ending.

    >>> import instrument
    >>> with instrument.profile() as prof, instrument.record_function("step"):
    ...     pass
    >>> to_arrow(prof)["name"].to_pylist()
    ['step']
    """
    return capture_of(prof).table().cast(SCHEMA)
