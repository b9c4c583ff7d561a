"""Checking data against known hashes."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from datapipes.bases.classes import Resumable, functional_datapipe
from datapipes.core import arguments
from datapipes.core.streams import StreamWrapper
from datapipes.readers.binary import is_seekable
from datapipes.resuming.place import Place
from datapipes.storage import contents
from datapipes.storage.urls import public


class Hashes:
    """The hexadecimal digests that files should have. A `str` and a `Path` name the same file."""

    def __init__(self, hash_dict: Mapping[Any, str], hash_type: str) -> None:
        if not isinstance(hash_dict, Mapping):
            raise TypeError(f"hash_dict must be a mapping, not {type(hash_dict).__name__}")
        self.hash_type = arguments.choice("hash_type", hash_type, ("sha256", "md5"))
        self.digests = {_plain(name): digest for name, digest in hash_dict.items()}
        for name, digest in self.digests.items():
            if not isinstance(digest, str):
                kind = type(digest).__name__
                raise TypeError(f"the hash of {public(name)} must be a str, not {kind}")

    def checked(self, name: object, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """The chunks, and after the last a RuntimeError if they are not what `name` should hold."""
        expected = self.digests.get(_plain(name))
        if expected is None:
            raise RuntimeError(f"Unspecified hash for file {public(name)}: it is not in hash_dict")
        hasher = self._hasher()
        for chunk in chunks:
            hasher.update(chunk)
            yield chunk
        if hasher.hexdigest() != expected.lower():
            raise RuntimeError(
                f"the {self.hash_type} hash of {public(name)} is {hasher.hexdigest()}, which does "
                f"not match the expected {expected}"
            )

    def match_file(self, path: str) -> bool:
        with open(path, "rb", buffering=0) as file:
            try:
                for _ in self.checked(path, contents.chunks(path, file)):
                    pass
            except RuntimeError:
                return False
        return True

    def _hasher(self) -> Any:
        import hashlib

        return getattr(hashlib, self.hash_type)(usedforsecurity=False)


def _plain(name: Any) -> Any:
    return name if type(name) is str or not isinstance(name, os.PathLike) else os.fspath(name)


@functional_datapipe("check_hash")
class HashChecker(Resumable[tuple[Any, Any]]):
    """Passes on each `(name, data)` whose hash is `hash_dict[name]`; else raises RuntimeError.

    >>> from datapipes import IterableWrapper
    >>> hashes = {"a": "900150983cd24fb0d6963f7d28e17f72"}
    >>> list(IterableWrapper([("a", b"abc")]).check_hash(hashes, "md5"))
    [('a', b'abc')]

    Data is bytes, a `str` (hashed as UTF-8) or a binary stream. A stream is read to its end, then
    rewound unless `rewind=False`. One that cannot seek is replaced with a temporary copy.

    `hash_dict` is copied when the pipe is built. Its keys may be `str` or `Path`.
    """

    _keeps_keys = _one_for_one = True

    def __init__(
        self,
        source_datapipe: Iterable[tuple[Any, Any]],
        hash_dict: Mapping[Any, str],
        hash_type: str = "sha256",
        rewind: bool = True,
    ) -> None:
        self.source_datapipe = arguments.iterable("source_datapipe", source_datapipe)
        self.hashes, self.rewind = Hashes(hash_dict, hash_type), rewind

    def _open_pass(self, at: Place) -> Iterator[tuple[Any, Any]]:
        return self._each(at.input(self.source_datapipe))

    def _each(self, items: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
        for item in items:
            name, data = contents.pair(item, self)
            if isinstance(data, contents.IN_MEMORY):
                whole: Any = data.encode() if isinstance(data, str) else data
                for _ in self.hashes.checked(name, (whole,)):
                    pass
                yield name, data
            else:
                yield name, self._checked_stream(name, data)

    def __len__(self) -> int:
        return arguments.length_of(self.source_datapipe, self)

    def _checked_stream(self, name: Any, data: Any) -> StreamWrapper:
        chunks = self.hashes.checked(name, _binary(name, contents.chunks(name, data)))
        stream = data if isinstance(data, StreamWrapper) else StreamWrapper(data)
        try:
            if self.rewind and not is_seekable(stream):
                with stream:
                    return StreamWrapper(contents.spooled(chunks), name=stream.name)
            for _ in chunks:
                pass
            if self.rewind:
                stream.seek(0)
        except BaseException:
            stream.close()
            raise
        return stream


def _binary(name: object, chunks: Iterable[Any]) -> Iterator[bytes]:
    for chunk in chunks:
        if isinstance(chunk, str):  # decoding may have changed its line ends
            raise TypeError(f"check_hash needs bytes: open {public(name)} in binary mode")
        yield chunk
