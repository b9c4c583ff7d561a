"""Which codec reads a file."""

from __future__ import annotations

import codecs

HEAD_BYTES = 256
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")


def check(encoding: str | None, errors: str = "strict") -> None:
    """Fail where the pipe is built."""
    try:
        "".encode("utf-8" if encoding is None else encoding)
    except (LookupError, TypeError):
        raise ValueError(f"encoding must name a text encoding, not {encoding!r}") from None
    try:
        codecs.lookup_error(errors)
    except (LookupError, TypeError):
        raise ValueError(f"errors must be a handler like 'replace', not {errors!r}") from None


def encoding_of(head: bytes, given: str | None = None) -> str:
    """The codec for a file that begins with `head`. It drops the byte-order mark, if any."""
    found = _detected(head[:HEAD_BYTES])
    if given is None:
        return found
    given = codecs.lookup(given).name
    if found.startswith(given):
        return found
    if given in ("utf-16", "utf-32"):
        return f"{given}-le"
    if given.startswith(found) and found != "utf-8" and head.startswith("\ufeff".encode(given)):
        return found
    return given


def _detected(head: bytes) -> str:
    if 0 not in head and head[:1] < b"\xef":  # most files, which need not wait for the import
        return "utf-8"
    import chardet

    sample = head * 16 if len(head) < 16 else head  # it says nothing of a few bytes
    found = chardet.detect(sample, include_encodings=_UNICODE, no_match_encoding="utf-8")
    return codecs.lookup(found["encoding"] or "utf-8").name
