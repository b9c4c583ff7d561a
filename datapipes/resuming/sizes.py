"""Tells whether the file that a reader had open is still the same."""

from __future__ import annotations

import io
import os
import re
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
    return [without_secrets(str(name)), size]


def old_name(name: object) -> str:
    """A name as states of version 1 knew it. It is only ever compared, as it may hold a secret."""
    scheme, text = r"(\b[A-Za-z][A-Za-z0-9+.-]{1,30}://?)", str(name)
    if "://" not in text:
        return text
    text = re.sub(scheme + r"(?:[^/?\s]*@|[^/:\[\s]*:(?!:|\d*(?:[/?#]|$))\S*@)", r"\1", text)
    return re.sub(scheme + r"""([^\s?#'"]*)(?:\?(?!\.\.\.)|#(?=\w+=))[^\s'"]+""", r"\1\2?...", text)
