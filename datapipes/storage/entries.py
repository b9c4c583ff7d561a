"""What the disk cache keeps for one item: a file at its path, or a list of the files made from it.

Every file appears whole, and the one that makes an entry count appears last. So a reader needs no
lock, and a writer that is killed leaves an entry that is complete or missing.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable

from datapipes.storage.locks import locked
from instrument.base.drafts import Draft, companion, save


def files_of(entry: str) -> list[str] | None:
    """The entry's files, if they are all there."""
    # In this order: a writer publishes the list before the file at the entry's own path.
    is_file, listing = os.path.isfile(entry), companion(entry, "files")
    if not os.access(listing, os.F_OK):
        return [entry] if is_file else None
    paths = _listed(entry, listing)
    return paths if paths and all(map(os.path.isfile, paths)) else None


def write(entry: str, files: Iterable[tuple[str, Iterable[bytes]]], timeout: float) -> list[str]:
    """Make the entry of these paths and contents, and return the paths. Hold its lock."""
    import zlib

    tag = f"{zlib.crc32(os.fsencode(os.path.abspath(entry))):08x}"
    paths: dict[str, None] = {}
    others: _FilesElsewhere | None = None
    with contextlib.ExitStack() as own_file:
        own: Draft | None = None
        for path, chunks in files:
            if path == entry or _is_spelling_of(entry, path):
                own_file.close()  # an earlier draft, under another spelling
                own = own_file.enter_context(Draft(path, tag))
                own.write(chunks)
            elif path.startswith(f"{entry}/"):
                save(path, chunks, tag)
            else:
                others = others or _FilesElsewhere(entry)
                with locked(path, timeout):
                    others.save(path, chunks, tag)
            paths[path] = None
        listing, alone = companion(entry, "files"), list(paths) == [entry]
        if paths and not alone:
            save(listing, [_listing(entry, paths)], tag)
        if own is not None:
            own.publish()
        if alone and os.access(listing, os.F_OK):
            os.unlink(listing)
    if others is not None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(others.notes)
    return list(paths)


class _FilesElsewhere:
    """A file outside the entry's own path may be another item's, and is then never replaced.

    Each is noted before it appears, so that the next try after a failure knows it as its own.
    """

    def __init__(self, entry: str) -> None:
        self.entry, self.notes = entry, companion(entry, "making")
        earlier = _listed(entry, companion(entry, "files")) + _listed(entry, self.notes)
        self.own = set(map(os.path.abspath, earlier))

    def save(self, path: str, chunks: Iterable[bytes], tag: str) -> None:
        if os.path.isfile(path) and os.path.abspath(path) not in self.own:
            if not _holds(path, chunks):  # items may share a file, such as a licence
                raise ValueError(
                    f"end_caching would write {path} for {self.entry}, but it is there with other "
                    "content. If that is another item's, give end_caching a filepath_fn that "
                    "returns another path for each file. If it is left over, delete it"
                )
            return
        with Draft(path, tag) as draft:
            draft.write(chunks)
            with open(self.notes, "ab", buffering=0) as notes:
                notes.write(b"\n" + _listing(self.entry, [path]))
            draft.publish()


def _holds(path: str, chunks: Iterable[bytes]) -> bool:
    with open(path, "rb") as file:
        return all(file.read(len(chunk)) == chunk for chunk in chunks) and not file.read(1)


def _listed(entry: str, listing: str) -> list[str]:
    """The paths on each line of `listing` that is whole."""
    import json

    folder, paths = _folder(entry), []
    with contextlib.suppress(FileNotFoundError), open(listing, "rb") as file:
        for line in file:
            with contextlib.suppress(ValueError, TypeError):
                paths += [folder + path if inside else path for inside, path in json.loads(line)]
    return paths


def _is_spelling_of(entry: str, path: str) -> bool:
    same_name = os.path.basename(path) == os.path.basename(entry)
    return same_name and os.path.realpath(path) == os.path.realpath(entry)


def _listing(entry: str, paths: Iterable[str]) -> bytes:
    """Paths in the entry's folder are kept relative to it, so that the cache can be moved."""
    import json

    folder = _folder(entry)
    return json.dumps([(p.startswith(folder), p.removeprefix(folder)) for p in paths]).encode()


def _folder(entry: str) -> str:
    return entry[: entry.rfind("/") + 1]
