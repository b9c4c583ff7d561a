"""How large one piece of a file may be. A damaged or hostile file could otherwise fill memory."""

from __future__ import annotations

import os

VARIABLE = "PIPESPAN_MAX_RECORD_MIB"
HEADER_BYTES = 16 << 20  # of one member of a tar archive: its long name and extended attributes


def record_bytes() -> int:
    """For a line or a record."""
    given = os.environ.get(VARIABLE) or "256"
    if not given.isdecimal() or not int(given):
        raise ValueError(f"{VARIABLE} must be a number of MiB above 0, not {given!r}")
    return int(given) << 20


def too_large(what: str, limit: int) -> str:
    return (
        f"the {what} is longer than {limit / 2**20:g} MiB, so the file may be damaged or of "
        f"another kind. If it really is so long, raise {VARIABLE}, which is {record_bytes() >> 20}"
    )
