"""Open files on their way through a pipeline."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar

from instrument.base.text import printable
from instrument.base.urls import without_secrets

BLOCK_SIZE = 1 << 15


class StreamWrapper:
    """A file that closes when it is dropped, and that can outlive the streams opened from it.

    >>> from io import BytesIO
    >>> archive = StreamWrapper(BytesIO())
    >>> member = StreamWrapper(BytesIO(b"abc"), archive)
    >>> archive.autoclose()
    >>> member.read(), archive.closed
    (b'abc', False)
    >>> member.close()
    >>> archive.closed
    True
    """

    closed = True  # until __init__ has run
    debug_unclosed_streams = False  # if True, `session_streams` holds each until it is closed
    session_streams: ClassVar[dict[Any, int]] = {}

    def __init__(
        self, file_obj: Any, parent_stream: StreamWrapper | None = None, name: str | None = None
    ) -> None:
        if parent_stream is not None and not isinstance(parent_stream, StreamWrapper):
            raise TypeError(
                f"parent_stream must be a StreamWrapper, not {type(parent_stream).__name__}"
            )
        self.file_obj, self.parent_stream, self.name = file_obj, parent_stream, name
        self.child_counter = 0
        self.close_on_last_child = self.closed = False
        if parent_stream is not None:
            parent_stream.child_counter += 1
        if self.debug_unclosed_streams:
            self.session_streams[self] = 1

    @classmethod
    def close_streams(cls, v: Any, depth: int = 0) -> None:
        """Close the streams in an item that a pipe drops."""
        if isinstance(v, StreamWrapper):
            v.close()
        elif depth < 10 and isinstance(v, dict | list | tuple):
            for part in v.values() if isinstance(v, dict) else v:
                if type(part) not in _PLAIN:
                    cls.close_streams(part, depth + 1)

    def close(self, *args: Any, **kwargs: Any) -> None:
        if self.closed:
            return
        self.closed = True
        if self.session_streams:
            self.session_streams.pop(self, None)
        try:
            if hasattr(self.file_obj, "close"):
                self.file_obj.close(*args, **kwargs)
        finally:
            if (parent := self.parent_stream) is not None:
                parent.child_counter -= 1
                if parent.close_on_last_child:
                    parent.autoclose()

    def autoclose(self) -> None:
        """Close now, or else when the last stream opened from this one has closed."""
        self.close_on_last_child = True
        if self.child_counter == 0:
            self.close()

    def read(self, *size: int | None, **options: Any) -> Any:
        # Spelt out, so that `pair()[1].read()` keeps the stream open until it has been read.
        return self.file_obj.read(*size, **options)

    def __getattr__(self, name: str) -> Any:
        # Before Python 3.11, pickle would take the file's `__getstate__` for the wrapper's.
        if name in ("file_obj", "__getstate__", "__setstate__"):
            raise AttributeError(name)
        return getattr(self.file_obj, name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(self.file_obj)})

    def __iter__(self) -> Iterator[Any]:
        # Not `yield from`, which would close the file with the loop. The frame keeps `self` open.
        for line in self.file_obj:  # noqa: UP028
            yield line

    def __next__(self) -> Any:
        return next(self.file_obj)

    def __enter__(self) -> StreamWrapper:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __del__(self) -> None:
        if not self.closed:
            try:  # noqa: SIM105  # at exit, this module's names may be gone already
                self.close()
            except Exception:
                pass

    def __repr__(self) -> str:
        name = "" if self.name is None else f"{self.name},"
        return printable(without_secrets(f"StreamWrapper<{name}{self.file_obj!r}>"))


_PLAIN = frozenset({int, float, str, bytes})


def janitor(obj: Any) -> None:
    """Close the streams in an item."""
    StreamWrapper.close_streams(obj)


def named(item: Any) -> tuple[str, Any]:
    """`item`, if it is the `(name, stream)` that a reader needs."""
    if isinstance(item, (tuple, list)) and len(item) == 2:
        name, stream = item
        if hasattr(stream, "read") or isinstance(stream, Iterator):
            return name, stream
        found = f"({type(name).__name__}, {type(stream).__name__})"
    else:
        found = type(item).__name__
    raise TypeError(f"a reader needs (name, stream) pairs, as from .open_files(), not {found}")


def unwrapped(stream: Any) -> Any:
    """The file itself, which is quicker to call. It stays open only while `stream` is held."""
    while isinstance(stream, StreamWrapper):
        stream = stream.file_obj
    return stream


def blocks(file: Any) -> Iterator[Any]:
    """The rest of a file in pieces, none empty. An iterator of lines will do for a file."""
    if not hasattr(file, "read"):
        yield from filter(None, file)
        return
    while block := file.read(BLOCK_SIZE):
        yield block


def close(stream: Any) -> None:
    if hasattr(stream, "close"):
        stream.close()


def holds_stream(item: object) -> bool:
    return StreamWrapper in map(type, item if type(item) is tuple else (item,))
