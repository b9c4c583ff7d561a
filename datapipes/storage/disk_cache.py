"""Caching on disk what the stages between `on_disk_cache` and `end_caching` make of each item.

Those stages run once for each missing item, on that item alone and under its lock. So every file
is known to belong to its item, whatever the stages buffer, and no lock is held across a `yield`.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from _native.pipes.restart_points import RestartPoints
from datapipes.bases.classes import IterDataPipe, Resumable, functional_datapipe
from datapipes.core import arguments
from datapipes.core.graph import sources_first
from datapipes.core.pipe import Pipe, is_pipe
from datapipes.epoch.upstream import NOBODY
from datapipes.iter.combining import Concater, Multiplexer, Zipper
from datapipes.iter.numbering import Enumerator, IndexAdder
from datapipes.iter.selecting import Header
from datapipes.iter.sharding import ShardingFilter
from datapipes.resuming.place import Place
from datapipes.storage import contents, entries
from datapipes.storage.hashing import Hashes
from datapipes.storage.locks import locked
from datapipes.storage.targets import target_of
from instrument import set_key


class _Miss:
    """The item that the cached stages are to work on."""

    def __init__(self, holder: OnDiskCacheHolder, item: Any, entry: str) -> None:
        self.holder, self.item, self.entry, self.taken = holder, item, entry, False


_miss: ContextVar[_Miss | None] = ContextVar("miss", default=None)


@functional_datapipe("on_disk_cache")
class OnDiskCacheHolder(IterDataPipe[Any]):
    """Lets an item skip the stages up to `end_caching` if `filepath_fn(item)` is already cached.

    >>> import tempfile
    >>> from pathlib import Path
    >>> from datapipes import IterableWrapper
    >>> def fetch(name):
    ...     print("fetching", name)
    ...     return name, b"data"
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     missing = IterableWrapper(["a"]).on_disk_cache(Path(folder).joinpath)
    ...     paths = missing.map(fetch).end_caching(same_filepath_fn=True)
    ...     [path.name for epoch in range(2) for path in paths]
    fetching a
    ['a', 'a']

    A cached file is made again if its hash is not `hash_dict[path]`, or `extra_check_fn(path)` is
    false. Iterated by itself, this pipe yields the items that are not cached.

    Items with the same path count as the same item. If an item's files are saved elsewhere, they
    are listed in a hidden `.NAME.files` beside that path. An item that makes no file is tried again
    in each pass. With `hash_dict`, every pass hashes every file, and new data with a wrong hash is
    a RuntimeError and is not kept. A full cache may be moved or made read-only.

    The stages up to `end_caching` run on one item at a time, so `prefetch` and `parallel_map` there
    work only within an item. `enumerate`, `add_index` and `header` are allowed only where they
    count the files made from one item, such as an archive's members.
    """

    def __init__(
        self,
        source_datapipe: Iterable[Any],
        filepath_fn: Callable[[Any], Any] | None = None,
        hash_dict: Mapping[Any, str] | None = None,
        hash_type: str = "sha256",
        extra_check_fn: Callable[[Any], bool] | None = None,
    ) -> None:
        self.source_datapipe = arguments.iterable("source_datapipe", source_datapipe)
        for name, fn in ("filepath_fn", filepath_fn), ("extra_check_fn", extra_check_fn):
            if fn is not None:
                arguments.function(name, fn, takes=1)
        self.filepath_fn, self.extra_check_fn = filepath_fn, extra_check_fn
        self.hashes = None if hash_dict is None else Hashes(hash_dict, hash_type)
        self._ended = False

    def __iter__(self) -> Iterator[Any]:
        if not self._ended:
            raise RuntimeError("on_disk_cache needs an end_caching() after it before iteration")
        miss = _miss.get()
        if miss is not None and miss.holder is self:
            miss.taken = True
            set_key(miss.entry)
            yield miss.item
            return
        for item, target, entry in self._entries(self.source_datapipe):
            if self._cached(target, entry) is None:
                set_key(entry)
                yield item

    def _entries(self, items: Iterable[Any]) -> Iterator[tuple[Any, Any, str]]:
        """Each item with its path, as the user gave it and as text."""
        for item in items:
            target = target_of(item, self.filepath_fn)
            yield item, target, os.fspath(target).rstrip("/")

    def _cached(self, target: Any, entry: str) -> list[str] | None:
        paths = entries.files_of(entry)
        if paths is None or (self.hashes and not all(map(self.hashes.match_file, paths))):
            return None
        # With many files to an item, nothing need be at the item's own path.
        if self.extra_check_fn and os.path.exists(entry) and not self.extra_check_fn(target):
            return None
        return paths


@functional_datapipe("end_caching")
class EndOnDiskCacheHolder(Resumable[str]):
    """Saves each `(name, data)` made since `on_disk_cache`, and yields all paths, cached or new.

    >>> import os, tempfile
    >>> from datapipes import IterableWrapper
    >>> def unpack(path):
    ...     return [(f"{path}/{name}", "text") for name in "ab"]
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     missing = IterableWrapper([f"{folder}/unpacked"]).on_disk_cache()
    ...     [os.path.basename(path) for path in missing.flatmap(unpack).end_caching("wt")]
    ['a', 'b']

    A file goes to `filepath_fn(name)`, to the path that the function of `on_disk_cache` gives if
    `same_filepath_fn`, or else to `name`. Data is a stream or its contents, whatever `skip_read`
    says. If another process is making an item, this one waits for up to `timeout` seconds.
    Two contents for one path are an error.

    `mode` is `"wb"`, or `"wt"` for text. An item's paths are yielded once all of its files are
    written. A wait that exceeds `timeout` raises TimeoutError.

    On a file system with no `flock`, a hidden `.owner` file serves as the lock. If its holder dies
    on another host, readers time out with an error that names the file to delete.
    """

    _takes_any_items = _holds_items = _opens_other_pipes = True
    _free_settings = ("timeout",)

    def __init__(
        self,
        datapipe: IterDataPipe[tuple[Any, Any]],
        mode: str = "wb",
        filepath_fn: Callable[[Any], Any] | None = None,
        *,
        same_filepath_fn: bool = False,
        skip_read: bool = False,
        timeout: float = 300,
    ) -> None:
        if filepath_fn is not None:
            arguments.function("filepath_fn", filepath_fn, takes=1)
            if same_filepath_fn:
                raise ValueError("filepath_fn and same_filepath_fn are mutually exclusive")
        if not isinstance(timeout, int | float):
            raise TypeError(f"timeout must be a number of seconds, not {type(timeout).__name__}")
        if not timeout >= 0:
            raise ValueError(f"timeout must be at least 0, not {timeout}")
        self.datapipe, self.binary, self.timeout = datapipe, contents.is_binary(mode), timeout
        self.holder = _holder_before(datapipe)
        self.filepath_fn = self.holder.filepath_fn if same_filepath_fn else filepath_fn
        self.holder._ended = True

    def _open_pass(self, at: Place) -> Iterator[str]:
        return at.run(self.holder.source_datapipe, functools.partial(self._paths, at))

    def _paths(self, at: Place, items: Iterator[Any], marks: RestartPoints) -> Iterator[str]:
        holder = self.holder
        for item, target, entry in holder._entries(items):
            marks.note(held=1)
            paths = holder._cached(target, entry)
            if paths is None:
                with locked(entry, self.timeout):
                    paths = holder._cached(target, entry)  # by whoever held the lock
                    if paths is None:
                        paths = self._make(_Miss(holder, item, entry), at)
            for path in paths:
                set_key(path)
                yield target if path == entry else path

    def _stage_inputs(self) -> Iterator[Pipe]:
        yield self.datapipe

    def _make(self, miss: _Miss, at: Place) -> list[str]:
        token, handed = _miss.set(miss), at.handed
        # Which worker makes which item is a matter of chance, so they are not to be compared.
        at.handed = handed._replace(alike=NOBODY)
        try:
            with contextlib.closing(self._files(miss)) as files:
                return entries.write(miss.entry, files, self.timeout)
        finally:
            at.handed = handed
            _miss.reset(token)

    def _files(self, miss: _Miss) -> Generator[tuple[str, Iterable[bytes]], None, None]:
        hashes, written = self.holder.hashes, set()
        for item in self.datapipe:
            if not miss.taken:
                raise RuntimeError(
                    f"end_caching got data that was not made from the item for {miss.entry}. "
                    "Move any stage that replays items, or reads its source in a thread of its "
                    "own making, out from between on_disk_cache and end_caching."
                )
            name, data = contents.pair(item, self)
            path = os.fspath(target_of(name, self.filepath_fn))
            if path in written:
                raise ValueError(
                    f"end_caching would write {path} twice for {miss.entry}, so one content would "
                    "be lost. Give it a filepath_fn that returns another path for each file"
                )
            written.add(path)
            chunks = contents.to_write(name, data, self.binary)
            yield path, chunks if hashes is None else hashes.checked(path, chunks)


def _holder_before(end: Any) -> OnDiskCacheHolder:
    """The `on_disk_cache` that is still open, once the stages after it are found fit to cache."""
    pipes = list(sources_first([end])) if is_pipe(end) else []
    holders = [pipe for pipe, _ in pipes if isinstance(pipe, OnDiskCacheHolder)]
    if not holders:
        raise RuntimeError("end_caching needs an on_disk_cache before it in the pipeline")
    holder = next((each for each in reversed(holders) if not each._ended), None)
    if holder is None:
        raise RuntimeError("end_caching can be called only once for each on_disk_cache")
    cached, single = {id(holder)}, {id(holder)}  # `single` yield one item in a pass
    for pipe, inputs in pipes:
        inside = [id(each) in cached for each in inputs]
        if not any(inside):
            continue
        cached.add(id(pipe))
        joins_others = isinstance(pipe, Concater | Multiplexer | Zipper) and not all(inside)
        has_one = all(id(each) in single for each in inputs)
        if has_one and pipe._one_for_one:
            single.add(id(pipe))
        counts_in_vain = has_one and isinstance(pipe, Enumerator | IndexAdder | Header)
        if joins_others or counts_in_vain or isinstance(pipe, ShardingFilter | OnDiskCacheHolder):
            raise ValueError(
                f"{type(pipe).__name__} cannot stand between on_disk_cache and end_caching, where "
                "each item passes alone. Put it before the one or after the other."
            )
    return holder
