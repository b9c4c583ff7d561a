"""The `(name, data)` items that are saved or hashed. Data is text, bytes, a stream or chunks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

from datapipes.core import streams
from datapipes.core.streams import StreamWrapper
from datapipes.storage.urls import public

IN_MEMORY = (bytes, str, bytearray, memoryview)


def pair(item: Any, pipe: object) -> tuple[Any, Any]:
    if type(item) is tuple or not isinstance(item, IN_MEMORY):
        try:
            name, data = item
        except (TypeError, ValueError):
            pass
        else:
            return name, data
    raise TypeError(
        f"{type(pipe).__name__} takes (name, data) pairs; this {type(item).__name__} is not one"
    )


def is_binary(mode: str) -> bool:
    """Whether a mode for writing is for bytes. The `w` may be left out."""
    if not isinstance(mode, str) or "".join(sorted(set(mode) - {"w", "+"})) not in ("", "b", "t"):
        raise ValueError(f"mode must be 'w' or 'wt' for text, or 'wb' for bytes; not {mode!r}")
    return "b" in mode


def chunks(name: object, data: Any) -> Iterable[Any]:
    if isinstance(data, IN_MEMORY):
        return (data,)
    if hasattr(data, "read"):
        return streams.blocks(data)
    try:
        return (memoryview(data).tobytes(),)  # an array
    except TypeError:
        if isinstance(data, Iterable) and not isinstance(data, dict):
            return data
    raise TypeError(
        f"the data of {public(name)} must be text, bytes or a stream, not {type(data).__name__}"
    )


def to_write(name: object, data: Any, binary: bool) -> Iterable[bytes]:
    """The bytes to write, with text as UTF-8. A stream is closed once it has been read."""
    if binary and type(data) is bytes:
        return (data,)
    return _encoded(name, data, binary)


def _encoded(name: object, data: Any, binary: bool) -> Iterator[bytes]:
    try:
        for chunk in chunks(name, data):
            if not isinstance(chunk, IN_MEMORY) or isinstance(chunk, str) == binary:
                wanted = "bytes, as mode is 'wb'" if binary else "text, unless mode is 'wb'"
                raise TypeError(
                    f"the data of {public(name)} must be {wanted}; not {type(chunk).__name__}"
                )
            yield chunk.encode() if isinstance(chunk, str) else bytes(chunk)
    finally:
        if isinstance(data, StreamWrapper):
            data.close()


def spooled(chunks: Iterable[bytes]) -> IO[bytes]:
    """The chunks in a temporary file that is ready to be read."""
    import tempfile

    with contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context(tempfile.TemporaryFile())
        file.writelines(chunks)
        file.seek(0)
        on_failure.pop_all()
    return file
