"""Users' text at a length that a page can afford."""

from __future__ import annotations

from instrument.base.text import printable

LONGEST = 200


def shortened(text: str, longest: int = LONGEST) -> str:
    """With control characters spelled out. Both ends stay: a path or a `#2` tells by its end.

    >>> shortened("shard-000123.tar/0042.jpg", 13)
    'shard-…42.jpg'
    """
    if len(text) > longest:
        text = f"{text[: longest // 2]}…{text[-(longest // 2) :]}"
    return text if text.isprintable() else printable(text)
