"""Saving items as local files."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from datapipes.bases.classes import Resumable, functional_datapipe
from datapipes.core import arguments
from datapipes.resuming.place import Place
from datapipes.storage import contents
from datapipes.storage.targets import target_of
from instrument.base import drafts


class Saving(Resumable[str]):
    """What the savers share. A subclass defines `_save`."""

    _keeps_keys = _one_for_one = True

    def __init__(
        self,
        source_datapipe: Iterable[tuple[Any, Any]],
        mode: str,
        filepath_fn: Callable[[Any], Any] | None,
    ) -> None:
        self.source_datapipe = arguments.iterable("source_datapipe", source_datapipe)
        if filepath_fn is not None:
            arguments.function("filepath_fn", filepath_fn, takes=1)
        self.mode, self.filepath_fn = mode, filepath_fn

    def _open_pass(self, at: Place) -> Iterator[str]:
        return self._each(at.input(self.source_datapipe))

    def _each(self, items: Iterable[Any]) -> Iterator[str]:
        binary = "b" in self.mode
        for item in items:
            name, data = contents.pair(item, self)
            target = target_of(name, self.filepath_fn)
            self._save(os.fspath(target), data, contents.to_write(name, data, binary))
            yield target

    def __len__(self) -> int:
        return arguments.length_of(self.source_datapipe, self)

    def _save(self, path: str, data: Any, chunks: Iterable[bytes]) -> None:
        raise NotImplementedError


@functional_datapipe("save_to_disk")
class Saver(Saving):
    """Writes each `(name, data)` to `filepath_fn(name)`, or else to `name`, and yields the path.

    >>> import tempfile
    >>> from pathlib import Path
    >>> from datapipes import IterableWrapper
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     notes = IterableWrapper([("a.txt", "first")])
    ...     [path.read_text() for path in notes.save_to_disk(filepath_fn=Path(folder).joinpath)]
    ['first']

    Data is text, written as UTF-8, or with `mode="wb"` bytes; or a stream of either. Folders are
    made as needed. A file appears whole or not at all, even if the process is killed.

    An older file stays until the new one is whole. Its permissions carry over, a symbolic link is
    written through, and other hard links keep the old contents. On macOS and on network file
    systems, a killed writer may leave a hidden `.NAME.*.part` file. Nothing calls `fsync`.

    If `filepath_fn` joins a folder to a name such as `../x` or `/x`, that is a ValueError. To
    detect this, a function that returns an absolute name unchanged is called again without the
    leading slash. A function that resolves `..` itself hides it from the check. With no
    `filepath_fn`, such a name is taken to be a path that you chose, and is written.
    """

    def __init__(
        self,
        source_datapipe: Iterable[tuple[Any, Any]],
        mode: str = "w",
        filepath_fn: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__(source_datapipe, "wb" if contents.is_binary(mode) else "w", filepath_fn)

    def _save(self, path: str, data: Any, chunks: Iterable[bytes]) -> None:
        drafts.save(path, chunks)
