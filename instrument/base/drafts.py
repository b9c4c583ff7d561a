"""Writing a file so that it appears whole or not at all."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from typing import BinaryIO

# On Linux a file can be born without a name, so that a killed writer leaves nothing behind.
_NAMELESS = getattr(os, "O_TMPFILE", 0) if os.path.isdir("/proc/self/fd") else 0


def companion(path: str, suffix: str) -> str:
    """A hidden file beside `path`, whose name fits however long that of `path` is."""
    folder, name = os.path.split(path)
    if len(raw := os.fsencode(name)) > 200:
        import hashlib

        name = hashlib.sha256(raw).hexdigest()
    return os.path.join(folder, f".{name}.{suffix}")


def temporary_name(path: str, tag: str | None = None) -> str:
    """Readers of a dataset directory pass over it, as it begins with a dot."""
    return companion(path, f"{tag or os.urandom(6).hex()}.part")


def save(path: str, chunks: Iterable[bytes], tag: str | None = None) -> None:
    with Draft(path, tag) as draft:
        draft.write(chunks)
        draft.publish()


@contextlib.contextmanager
def atomic(
    path: str | os.PathLike[str], mode: int = 0o666, through_link: bool = True
) -> Iterator[BinaryIO]:
    """A binary file that takes the name `path` once the block has succeeded."""
    with Draft(os.fspath(path), mode=mode, make_folder=False, through_link=through_link) as draft:
        with open(draft.fileno(), "wb", closefd=False) as file:
            yield file
        draft.publish()


class Draft:
    """A file that takes the name `path` at `publish()`, and vanishes if the block ends first.

    Where it needs a name of its own until then, a `tag` fixes that name, so that the next writer
    clears away what a killed one left. Only one writer at a time may use a tag.
    """

    def __init__(
        self,
        path: str,
        tag: str | None = None,
        mode: int = 0o666,
        make_folder: bool = True,
        through_link: bool = True,
    ) -> None:
        self._path, self._tag, self._mode, self._make_folder = path, tag, mode, make_folder
        self._through_link = through_link  # a symbolic link stays, and its target is replaced
        self._temporary: str | None = None
        self._nameless = False
        try:
            self._fd = self._open()
        except OSError as error:
            error.filename = path
            raise

    def fileno(self) -> int:
        return self._fd

    def write(self, chunks: Iterable[bytes]) -> None:
        for chunk in chunks:
            try:
                written = os.write(self._fd, chunk)
                while written < len(chunk):
                    written += os.write(self._fd, memoryview(chunk)[written:])
            except OSError as error:
                error.filename = self._path
                raise

    def publish(self) -> None:
        if self._nameless:
            try:
                self._link(self._path)
            except FileExistsError:  # a link cannot replace a file
                self._link(self._name_temporary())
        self._close()  # first, as a network file system reports a failed write only now
        if self._temporary is not None:
            os.replace(self._temporary, self._path)
            self._temporary = None

    def __enter__(self) -> Draft:
        return self

    def __exit__(self, *error: object) -> None:
        if self._temporary is not None:
            with contextlib.suppress(OSError):
                os.unlink(self._temporary)
        self._close()

    def _open(self) -> int:
        if not os.access(self._path, os.F_OK, follow_symlinks=False):  # cheaper than an exception
            return self._create()
        if os.path.exists(self._path) and not os.path.isfile(self._path):
            return os.open(self._path, os.O_WRONLY)  # a pipe or device must not be replaced
        if self._through_link and os.path.islink(self._path):
            self._path = os.path.realpath(self._path)
        fd = self._create()
        with contextlib.suppress(OSError):  # a private file stays private
            os.fchmod(fd, stat.S_IMODE(os.stat(self._path).st_mode) & 0o777)
        return fd

    def _create(self) -> int:
        folder = self._path[: self._path.rfind("/") + 1] or "."
        try:
            return self._create_in(folder)
        except FileNotFoundError:
            if not self._make_folder:
                raise
            os.makedirs(folder, exist_ok=True)
            return self._create_in(folder)

    def _create_in(self, folder: str) -> int:
        if _NAMELESS:
            try:
                fd = os.open(folder, os.O_WRONLY | _NAMELESS, self._mode)
            except OSError:  # not every file system can, and any other fault will show below
                pass
            else:
                self._nameless, self._temporary = True, None
                return fd
        return os.open(self._name_temporary(), os.O_WRONLY | os.O_CREAT | os.O_EXCL, self._mode)

    def _name_temporary(self) -> str:
        self._temporary = temporary_name(self._path, self._tag)
        if self._tag:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._temporary)
        return self._temporary

    def _link(self, path: str) -> None:
        # With a `src_dir_fd`, which an absolute path ignores, Python has the link followed.
        os.link(f"/proc/self/fd/{self._fd}", path, src_dir_fd=self._fd, follow_symlinks=True)

    def _close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)
