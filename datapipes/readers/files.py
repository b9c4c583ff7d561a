"""Pipes that find files, open them and read them whole."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any, NoReturn, TypeVar

from _native.pipes.combinators import Expand
from datapipes.bases.classes import IterDataPipe, Resumable, functional_datapipe
from datapipes.core import arguments, streams
from datapipes.core.streams import StreamWrapper
from datapipes.iter.wrapping import IterableWrapper, listed_by
from datapipes.readers import encodings, text
from datapipes.resuming.expanding import Spot, reading
from datapipes.resuming.place import Place
from instrument import set_key

T = TypeVar("T")
Path = str | os.PathLike[str]


class NominalLength(Resumable[T]):
    """A pipe that cannot count its items, so that `len()` is what the user said, if anything."""

    def __init__(self, datapipe: Iterable[Any], length: int = -1) -> None:
        self.datapipe = arguments.iterable("datapipe", datapipe)
        self.length = arguments.count("length", length, least=-1)

    def __len__(self) -> int:
        if self.length == -1:
            raise arguments.no_length(self)
        return self.length


def matches(name: str, masks: str | Sequence[str]) -> bool:
    """Whether a file's name fits any mask, as it is or with its extensions in lower case."""
    if not masks:
        return True
    from fnmatch import fnmatchcase

    spellings = {name}
    if not name.islower():
        spellings.update(name[:at] + name[at:].lower() for at, c in enumerate(name) if c == ".")
    masks = [masks] if isinstance(masks, str) else masks
    return any(fnmatchcase(spelling, mask) for mask in masks for spelling in spellings)


@functional_datapipe("list_files")
class FileLister(NominalLength[str]):
    """Yields the paths of the files in each `root` whose names fit `masks`, in sorted order.

    >>> import json
    >>> [os.path.basename(path) for path in FileLister(json.__path__, "*coder.py")]
    ['decoder.py', 'encoder.py']

    A root may itself be a file. `*.csv` also finds `DATA.CSV`. With `recursive`, links to folders
    are followed, and a folder that can be reached in several ways is listed once.
    """

    _takes_any_items = _holds_items = True

    def __init__(
        self,
        root: Path | Iterable[Path] = ".",
        masks: str | Sequence[str] = "",
        *,
        recursive: bool = False,
        abspath: bool = False,
        non_deterministic: bool = False,
        length: int = -1,
    ) -> None:
        roots = [root] if isinstance(root, str | os.PathLike) else arguments.iterable("root", root)
        super().__init__(
            roots if isinstance(roots, IterDataPipe) else IterableWrapper(roots), length
        )
        if masks and not (isinstance(masks, Iterable) and all(isinstance(m, str) for m in masks)):
            raise TypeError(f"masks must be a str or a list of them, not {masks!r}")
        self.masks, self.recursive, self.abspath = masks, recursive, abspath
        self.non_deterministic = non_deterministic

    def _open_pass(self, at: Place) -> Iterator[str]:
        items, marks = at.follow(self.datapipe)
        return at.select(Expand(items, self._keyed, marks), marks.given)

    def _keyed(self, root: Path) -> Iterator[str]:
        for path in self._under(root):
            set_key(path)
            yield path

    def _listed(self) -> list[str] | None:
        roots = listed_by(self.datapipe)
        return None if roots is None else [path for root in roots for path in self._under(root)]

    def _under(self, given: Path) -> Iterator[str]:
        root = os.path.abspath(given) if self.abspath else os.fspath(given)
        if os.path.isfile(root):
            if matches(os.path.basename(root), self.masks):
                yield root
            return
        reached = {os.path.realpath(root)}
        for folder, folders, names in os.walk(root, onerror=_raise, followlinks=True):
            if not self.non_deterministic:
                names.sort()
            prefix = os.path.join(folder, "")
            yield from (prefix + name for name in names if matches(name, self.masks))
            if not self.recursive:
                return
            if not self.non_deterministic:
                folders.sort()
            real = os.path.realpath(folder)
            folders[:] = [name for name in folders if _is_new(real, name, reached)]


def _is_new(parent: str, name: str, reached: set[str]) -> bool:
    """Whether to go down into a folder. `reached` has the root and the targets of links so far."""
    path = os.path.join(parent, name)
    if not os.path.islink(path):
        return path not in reached
    above = target = os.path.realpath(path)
    if parent.startswith(os.path.join(target, "")):  # a loop
        return False
    while above not in reached:
        if above == (above := os.path.dirname(above)):
            reached.add(target)
            return True
    return False


def _raise(error: OSError) -> NoReturn:
    raise error


@functional_datapipe("open_files")
class FileOpener(NominalLength[tuple[str, StreamWrapper]]):
    """Opens each path as text, or as bytes with `mode="b"`, and yields `(path, stream)`.

    >>> import json
    >>> ["JSON" in stream.readline() for path, stream in FileOpener([json.__file__])]
    [True]

    Text is UTF-8 unless it shows itself to be UTF-16 or UTF-32, or `encoding` is given. A stream
    closes when a reader has finished it, or when it is dropped.

    A byte-order mark decides the encoding, and is dropped. UTF-16 with no mark is recognised from
    the first 256 bytes. Legacy encodings and the locale's are never guessed.
    """

    _one_for_one = True

    def __init__(
        self,
        datapipe: Iterable[Path],
        mode: str = "r",
        encoding: str | None = None,
        length: int = -1,
    ) -> None:
        if isinstance(datapipe, str | os.PathLike):
            raise TypeError(f"datapipe must yield paths, not be one: try [{datapipe!r}]")
        super().__init__(datapipe, length)
        self.mode = arguments.choice("mode", mode, ("r", "t", "rt", "b", "rb"))
        if "b" in mode and encoding is not None:
            raise ValueError("encoding has no meaning in binary mode")
        encodings.check(encoding)
        self.encoding = encoding

    def _open_pass(self, at: Place) -> Iterator[tuple[str, StreamWrapper]]:
        return self._each(at.input(self.datapipe))

    def _each(self, items: Iterable[Any]) -> Iterator[tuple[str, StreamWrapper]]:
        for item in items:
            path = os.fspath(item)
            set_key(path)
            yield path, self._open(path)  # held in no variable, so it closes when it is dropped

    def _open(self, path: str) -> StreamWrapper:
        file = open(path, "rb")  # noqa: SIM115
        stream = StreamWrapper(file)
        if "b" not in self.mode:
            stream.file_obj = text.TextFile(file, self.encoding)
        return stream


@functional_datapipe("read_from_stream")
class StreamReader(Resumable[tuple[str, Any]]):
    """Yields `(name, content)` for each `(name, stream)`, in pieces of size `chunk` if given.

    >>> from io import StringIO
    >>> list(StreamReader([("a", StringIO("abc"))], chunk=2))
    [('a', 'ab'), ('a', 'c')]

    An empty stream has an empty content, and no pieces.

    In torchdata, an empty stream yields nothing.
    """

    _takes_any_items = _holds_items = True

    def __init__(self, datapipe: Iterable[tuple[str, Any]], chunk: int | None = None) -> None:
        self.datapipe = arguments.iterable("datapipe", datapipe)
        self.chunk = None if chunk in (None, -1) else arguments.count("chunk", chunk)

    def _open_pass(self, at: Place) -> Iterator[tuple[str, Any]]:
        return reading(at, self.datapipe, self._read)

    def _read(self, item: object, spot: Spot) -> Iterator[tuple[str, Any]]:
        name, stream = streams.named(item)
        try:
            if self.chunk is None:
                set_key(name)
                content = stream.read()
                spot.note_end()
                yield name, content
            else:
                spot.open(name, stream)
                for number in count(1):
                    set_key(name, number)
                    if not (content := stream.read(self.chunk)):
                        break
                    yield name, content
        finally:
            streams.close(stream)
        set_key(None)  # finding the end made no sample
