"""Listing, opening and saving files wherever fsspec reaches: S3, GCS, Azure, HTTP, SFTP, ..."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from _native.pipes.combinators import Expand
from datapipes.bases.classes import IterDataPipe, Resumable, functional_datapipe
from datapipes.core import arguments, streams
from datapipes.core.streams import StreamWrapper
from datapipes.iter.wrapping import IterableWrapper, listed_by
from datapipes.readers import encodings, text
from datapipes.readers.files import matches
from datapipes.resuming.place import Place
from datapipes.storage import contents
from datapipes.storage.downloads import Download
from datapipes.storage.saving import Saving
from datapipes.storage.urls import cause_of, public
from instrument import set_key
from instrument.base import drafts

T = TypeVar("T")
Path = str | os.PathLike[str]
_KEPT_ERRORS = (FileNotFoundError, PermissionError, ImportError)  # others become OSError
_TEXT_OPTIONS = ("encoding", "errors", "newline")


def _fsspec() -> Any:
    try:
        import fsspec
    except ModuleNotFoundError as error:
        message = "this pipe needs fsspec: pip install 'pipespan[fsspec]'"
        raise ModuleNotFoundError(message, name="fsspec") from error
    return fsspec


def _at(url: str, connection: dict[str, Any], action: Callable[..., T], *args: Any) -> T:
    """`action(file system, path, *args)`. Its errors do not show the URL's credentials."""
    _drop_inherited_loop()
    try:
        return action(*_fsspec().core.url_to_fs(url, **connection), *args)
    except Exception as error:
        if public(url) == url:
            raise
        kind = type(error) if type(error) in _KEPT_ERRORS else OSError
        failure = kind(f"{public(url)}: {cause_of(error)}")
    raise failure


def _drop_inherited_loop() -> None:
    """Before 2025.3.2, fsspec in a forked child waits for ever on its parent's event loop."""
    asyn = sys.modules.get("fsspec.asyn")
    [thread] = getattr(asyn, "iothread", [None])
    if asyn is not None and thread is not None and not thread.is_alive():
        asyn.reset_lock()


def _is_local(fs: Any) -> bool:
    return type(fs).__name__ == "LocalFileSystem"


@functional_datapipe("list_files_by_fsspec")
class FSSpecFileLister(Resumable[str]):
    """Yields the URL of everything directly in each `root` that fits `masks`, in sorted order.

    >>> import fsspec
    >>> fsspec.filesystem("memory").pipe({"/listed/a.csv": b"", "/listed/b.txt": b""})
    >>> list(FSSpecFileLister("memory://listed", "*.csv"))
    ['memory:///listed/a.csv']

    A mask may fit the name or the whole path. A root that is a file is yielded as it is. Other
    keywords go to the file system, such as `anon=True`.

    End the URL of an HTTP folder with `/`. The empty objects that mark folders in S3 are left out.
    """

    _takes_any_items = _holds_items = True
    _free_settings = ("kwargs_for_connection",)

    def __init__(
        self, root: Path | Iterable[Path], masks: str | Sequence[str] = "", **kwargs: Any
    ) -> None:
        _fsspec()
        roots = [root] if isinstance(root, str | os.PathLike) else arguments.iterable("root", root)
        self.datapipe = roots if isinstance(roots, IterDataPipe) else IterableWrapper(roots)
        if masks and not (isinstance(masks, Iterable) and all(isinstance(m, str) for m in masks)):
            raise TypeError(f"masks must be a str or a list of them, not {masks!r}")
        self.masks, self.kwargs_for_connection = masks, kwargs

    def _open_pass(self, at: Place) -> Iterator[str]:
        items, marks = at.follow(self.datapipe)
        return at.select(Expand(items, self._keyed, marks), marks.given)

    def _keyed(self, root: Path) -> Iterator[str]:
        for url in self._under(root):
            set_key(public(url))
            yield url

    def _listed(self) -> list[str] | None:
        roots = listed_by(self.datapipe)
        return None if roots is None else [url for root in roots for url in self._under(root)]

    def _under(self, root: Path) -> list[str]:
        return _at(os.fspath(root), self.kwargs_for_connection, self._list, os.fspath(root))

    def _list(self, fs: Any, path: str, root: str) -> list[str]:
        # To HTTP a folder is a file too: a page of links.
        if not root.endswith("/") and fs.isfile(path):
            return [root]
        before, cut, after = _around(root, path)
        if _is_local(fs):  # quicker than its own
            paths = [f"{path.rstrip('/')}/{name}" for name in os.listdir(path)]
        else:
            paths = [
                each["name"] for each in fs.ls(path, detail=True) if not _is_marker(each, path)
            ]
        found = _fitting(paths, self.masks or "*")
        return [
            name if "://" in name else before + name.removeprefix(cut) + after
            for name in sorted(found)
        ]


def _is_marker(entry: dict[str, Any], folder: str) -> bool:
    """An object store has no folders, so programs put an empty object in the place of each."""
    name = entry["name"]
    if entry.get("size") or "://" in name:
        return False
    is_itself = name.rstrip("/") == folder.rstrip("/")
    return is_itself or (entry.get("type") == "file" and name.endswith(("/", "_$folder$")))


def _fitting(paths: Iterable[str], masks: str | Sequence[str]) -> Iterator[str]:
    import fnmatch
    import re

    patterns = map(fnmatch.translate, [masks] if isinstance(masks, str) else masks)
    fits = re.compile("|".join(patterns)).match
    for path in paths:
        name = path.rpartition("/")[2]
        if fits(name) or fits(path) or (name != name.lower() and matches(name, masks)):
            yield path


def _around(url: str, path: str) -> tuple[str, str, str]:
    """For a name under `path`: the start of its URL, what that replaces, and any `::` chain."""
    start, found, rest = url.partition("://")
    if not found:
        return url[: url.rfind("::") + 2] if "::" in url else "", "", ""
    rest, chained, chain = rest.partition("::")
    rest, path = rest.rstrip("/"), path.rstrip("/")
    if rest.endswith(path):
        return f"{start}://{rest.removesuffix(path)}", "", chained + chain
    if path.endswith(rest) or start in ("file", "local"):  # it was made absolute
        return f"{start}://", "", chained + chain
    # As for Azure, where `container@account/folder` has the path `container/folder`.
    return f"{start}://{rest}", path, chained + chain


class _Opened(StreamWrapper):
    """Keeps its file system alive: an archive's closes the archive when it is collected."""

    def __init__(self, file: Any, fs: Any) -> None:
        super().__init__(file)
        self._fs = fs


@functional_datapipe("open_files_by_fsspec")
class FSSpecFileOpener(Resumable[tuple[str, StreamWrapper]]):
    """Opens each URL as text, or as bytes with `mode="rb"`, and yields `(url, stream)`.

    >>> import fsspec
    >>> fsspec.filesystem("memory").pipe("/opened/a.txt", "é".encode("utf-16"))
    >>> [stream.read() for url, stream in FSSpecFileOpener(["memory://opened/a.txt"])]
    ['é']

    Text is decoded as by `open_files`. `kwargs_for_open` go to the file system's `open`, such as
    `encoding` or `block_size`, and other keywords to the file system itself.

    A failed read is an OSError that names the URL. The file system's options are not part of a
    saved state, so they may change before a resume.
    """

    _one_for_one = True
    _free_settings = ("kwargs_for_connection", "kwargs_for_open")

    def __init__(
        self,
        source_datapipe: Iterable[Path],
        mode: str = "r",
        *,
        kwargs_for_open: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        _fsspec()
        if isinstance(source_datapipe, str | os.PathLike):
            raise TypeError("source_datapipe must yield URLs, not be one: put it in a list")
        self.source_datapipe = arguments.iterable("source_datapipe", source_datapipe)
        self.mode = arguments.choice("mode", mode, _modes("rwax", bare=True))
        self.kwargs_for_open, self.kwargs_for_connection = dict(kwargs_for_open or {}), kwargs
        encodings.check(self.kwargs_for_open.get("encoding"))

    def _open_pass(self, at: Place) -> Iterator[tuple[str, StreamWrapper]]:
        return self._each(at.input(self.source_datapipe))

    def _each(self, items: Iterable[Any]) -> Iterator[tuple[str, StreamWrapper]]:
        for item in items:
            url = os.fspath(item)
            set_key(public(url))
            yield url, _at(url, self.kwargs_for_connection, self._open, url)

    def __len__(self) -> int:
        return arguments.length_of(self.source_datapipe, self)

    def _other_settings(self) -> dict[str, Any]:
        """Those of `kwargs_for_open` that change what is read. The rest may hold credentials."""
        return {name: self.kwargs_for_open.get(name) for name in (*_TEXT_OPTIONS, "compression")}

    def _open(self, fs: Any, path: str, url: str) -> StreamWrapper:
        options = dict(self.kwargs_for_open)
        if self.mode[0] in "wax":
            return _Opened(fs.open(path, self.mode, **options), fs)
        decoding = {name: options.pop(name) for name in _TEXT_OPTIONS if name in options}
        if _is_local(fs) and not options:
            file: Any = open(path, "rb")  # noqa: SIM115
        else:
            file = fs.open(path, "rb", **options)
            if not ("b" in self.mode and isinstance(file, io.BytesIO)):  # that cannot fail
                file = Download(file, url, OSError, file.close)
        stream = _Opened(file, fs)
        if "b" not in self.mode:
            encoding = decoding.pop("encoding", None)
            stream.file_obj = (
                io.TextIOWrapper(file, encodings.encoding_of(file.peek(), encoding), **decoding)
                if decoding
                else text.TextFile(file, encoding)
            )
        return stream


def _modes(verbs: str, bare: bool = False) -> list[str]:
    return [verb + kind for verb in verbs for kind in ("", "t", "b")] + ["t", "b"] * bare


@functional_datapipe("save_by_fsspec")
class FSSpecSaver(Saving):
    """Writes each `(name, data)` to the URL `filepath_fn(name)`, or else `name`, and yields it.

    >>> from datapipes import IterableWrapper
    >>> notes = IterableWrapper([("a.txt", "first")])
    >>> list(notes.save_by_fsspec(filepath_fn="memory://saved/{}".format))
    ['memory://saved/a.txt']

    Data is as for `save_to_disk`. A stream is read to its end before the target is touched.
    `kwargs_for_open` go to the file system's `open`, and other keywords to the file system itself.

    A local file that is saved with `"w"` or `"wb"` and no `kwargs_for_open` appears whole or not at
    all. Elsewhere, that depends on the file system.
    """

    _free_settings = ("kwargs_for_connection", "kwargs_for_open")

    def __init__(
        self,
        source_datapipe: Iterable[tuple[Any, Any]],
        mode: str = "w",
        filepath_fn: Callable[[Any], Any] | None = None,
        *,
        kwargs_for_open: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        _fsspec()
        super().__init__(
            source_datapipe, arguments.choice("mode", mode, _modes("wax")), filepath_fn
        )
        self.kwargs_for_open, self.kwargs_for_connection = dict(kwargs_for_open or {}), kwargs
        encodings.check(self.kwargs_for_open.get("encoding"))

    def _save(self, path: str, data: Any, chunks: Iterable[bytes]) -> None:
        if isinstance(data, contents.IN_MEMORY):
            _at(path, self.kwargs_for_connection, self._write, tuple(chunks))
            return
        # A file system would keep, as a whole file, what it got of a stream that then failed.
        with contents.spooled(chunks) as whole:
            _at(path, self.kwargs_for_connection, self._write, streams.blocks(whole))

    def _write(self, fs: Any, path: str, chunks: Iterable[Any]) -> None:
        verb, options = self.mode[0], self.kwargs_for_open
        if verb == "w" and not options and _is_local(fs):
            drafts.save(path, chunks)
            return
        mode = f"{verb}b"
        if "b" not in self.mode and not options.keys().isdisjoint(_TEXT_OPTIONS):
            import codecs

            mode, options = verb, {"encoding": "utf-8", **options}
            chunks = codecs.iterdecode(chunks, "utf-8")
        with fs.open(path, mode, **options) as file:
            for chunk in chunks:
                file.write(chunk)
