"""Streams from afar, whose failures say which URL failed, and are never taken for the end."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import Any

from datapipes.storage.urls import cause_of, public


class Download(io.BufferedReader):
    """Reads `source`, and offers its other attributes. A failure is raised as `error_type`."""

    def __init__(
        self,
        source: Any,
        url: str,
        error_type: Callable[[str], OSError],
        close: Callable[[], object],
    ) -> None:
        super().__init__(_Guard(source, public(url), error_type, close), 64 * 1024)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.raw.source, name)  # type: ignore[attr-defined]


class _Guard(io.RawIOBase):
    def __init__(
        self,
        source: Any,
        name: str,
        error_type: Callable[[str], OSError],
        close: Callable[[], object],
    ) -> None:
        self.source, self.name, self._error_type, self._close = source, name, error_type, close
        self._position = 0
        self._failure: str | None = None
        # A slow reply's first lines should not have to wait for a buffer's worth.
        self._read_some = getattr(source, "read1", source.read)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        # fsspec's files all claim to be, even a reply of unknown size that is being streamed.
        return bool(self.source.seekable()) and getattr(self.source, "size", 0) is not None

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.source.seek(offset, whence)
        self._position = int(self.source.tell())
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._take(self._read_some, len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._take(self.source.read)

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._close()

    def _take(self, read: Callable[..., bytes], *size: int) -> bytes:
        if self._failure is None:  # after a failure, the source may well claim to have ended
            try:
                data = read(*size)
            except MemoryError:
                raise
            except Exception as error:
                self._failure = f"could not read {self.name} to its end: {cause_of(error)}"
            else:
                self._position += len(data)
                return data
        raise self._error_type(self._failure)  # out here, the original and its URL stay behind
