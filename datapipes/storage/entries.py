"""What the disk cache keeps for one item: a file at its path, or a list of the files made from it.

Every file appears whole, and the one that makes an entry count appears last. So a reader needs no
lock, and a writer that is killed leaves an entry that is complete or missing.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable

from instrument.base.drafts import Draft, companion, save


def files_of(entry: str) -> list[str] | None:
    """The entry's files, if they are all there."""
    # In this order: a writer publishes the list before the file at the entry's own path.
    is_file, listing = os.path.isfile(entry), companion(entry, "files")
    if not os.access(listing, os.F_OK):
        return [entry] if is_file else None
    import json

    folder = _folder(entry)
    try:
        with open(listing, "rb") as file:
            paths = [folder + path if inside else path for inside, path in json.load(file)]
    except (FileNotFoundError, ValueError, TypeError):
        return None
    return paths if paths and all(map(os.path.isfile, paths)) else None


def write(entry: str, files: Iterable[tuple[str, Iterable[bytes]]]) -> list[str]:
    """Make the entry of these paths and contents, and return the paths. Hold its lock."""
    import zlib

    tag = f"{zlib.crc32(os.fsencode(os.path.abspath(entry))):08x}"
    paths: dict[str, None] = {}
    with contextlib.ExitStack() as own_file:
        own: Draft | None = None
        for path, chunks in files:
            if path == entry or _is_spelling_of(entry, path):
                own_file.close()  # an earlier draft, under another spelling
                own = own_file.enter_context(Draft(path, tag))
                own.write(chunks)
            else:
                save(path, chunks, tag)
            paths[path] = None
        listing, alone = companion(entry, "files"), list(paths) == [entry]
        if paths and not alone:
            save(listing, [_listing(entry, paths)], tag)
        if own is not None:
            own.publish()
        if alone and os.access(listing, os.F_OK):
            os.unlink(listing)
    return list(paths)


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
