"""URLs as they may be shown in errors, warnings and profiles."""

from __future__ import annotations

import re

# People leave @, / and ? unescaped in passwords: what follows a colon and is no port is one.
_USER = r"(?<=://)(?:[^/?]*@|[^/:\[]*:(?!:|\d*(?:[/?#]|$))\S*@)"
_QUERY = r"\?[^\s'\"]+"


def public(name: object) -> str:
    """A URL without its user, password and query, where signatures go. A path stays as it is.

    >>> public("https://me:secret@example.com/a.tar?signature=secret")
    'https://example.com/a.tar?...'
    """
    text = str(name)
    if "://" not in text:
        return text
    address, asks, _ = (re.sub(_USER, "", text) if "@" in text else text).partition("?")
    return f"{address}?..." if asks else address


def cause_of(error: BaseException) -> str:
    """What went wrong, in the words of the innermost error, with no credentials."""
    seen = {id(error)}
    while (inner := error.__cause__ or error.__context__) and id(inner) not in seen:
        if error.__suppress_context__ and error.__cause__ is None:
            break
        seen.add(id(error := inner))
    text = re.sub(_QUERY, "?...", re.sub(_USER, "", str(error)))
    kind = type(error).__name__
    return text if text.startswith(kind) else f"{kind}: {text}".removesuffix(": ")
