"""Tells whether the file that a reader had open is still the same."""

from __future__ import annotations

import io
import os
from typing import Any

from datapipes.core.streams import StreamWrapper
from instrument.base.urls import without_secrets


def identity(name: object, stream: Any) -> list[Any]:
    """Its name, and the size of the local file that it is read from, if there is one."""
    while type(stream) is StreamWrapper and stream.parent_stream is not None:
        stream = stream.parent_stream
    file = getattr(stream, "file_obj", stream)
    raw = getattr(getattr(file, "bytes", file), "raw", None)
    size = os.fstat(raw.fileno()).st_size if type(raw) is io.FileIO and not raw.closed else None
    name = str(name)
    return [without_secrets(name) if "://" in name else name, size]
