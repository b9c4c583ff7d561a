"""URLs as they may be shown and stored: with no user, password, query or fragment."""

from __future__ import annotations

import collections
import functools
import os
import re

# A path that has been normalised has only one slash there.
_SCHEME = r"(\b[A-Za-z][A-Za-z0-9+.-]{1,30}://?)"
# People leave @, / and ? unescaped in passwords: what follows a colon and is no port is one.
_USER = _SCHEME + r"(?:[^/?\s]*@|[^/:\[\s]*:(?!:|\d*(?:[/?#]|$))\S*@)"
_QUERY = _SCHEME + r"([^\s?#'\"]*)(?:\?(?!\.\.\.)|#(?=\w+=))[^\s'\"]+"

_archives: collections.deque[str] = collections.deque(maxlen=64)


def without_secrets(text: str) -> str:
    """Any text, with what may be secret left out of each URL in it.

    >>> without_secrets("get('https://me:secret@example.com/a.tar?signature=secret')")
    "get('https://example.com/a.tar?...')"
    """
    return _cleaned(text) if ":/" in text else text


def without_users(text: str) -> str:
    return re.sub(_USER, r"\1", text) if "@" in text else text


def expect_members(archive: str) -> None:
    """Paths will go on from the end of this URL's query, and that part of them is no secret."""
    if ":/" in archive and "?" in archive:
        _archives.appendleft(os.path.normpath(archive))


@functools.lru_cache(maxsize=64)
def _cleaned(text: str) -> str:
    if "?" in text:
        for archive in [each for each in tuple(_archives) if f"{each}/" in text][:1]:
            text = text.replace(archive, f"{without_users(archive).partition('?')[0]}?...")
    text = without_users(text)
    return re.sub(_QUERY, r"\1\2?...", text) if "?" in text or "#" in text else text
