"""A colour for each name, which is the same in every chart and on every page."""

from __future__ import annotations

import re
import zlib

# No red, which marks the bottleneck.
_HUES = (60, 100, 140, 175, 210, 245, 280, 315)
_LIGHTNESS = (0.78, 0.62)
_OF_KINDS = {
    "start-up": "oklch(0.5 0.07 55)",
    "shutdown": "oklch(0.5 0.07 125)",
    "transfer": "oklch(0.5 0.07 235)",
    "garbage collection": "oklch(0.5 0.07 330)",
    "unexplained": "oklch(0.55 0 0)",
    "other": "oklch(0.78 0 0)",
}


def colour_of(name: str) -> str:
    """A stage's number depends on what else was built, so it does not count.

    >>> colour_of("decode#2"), colour_of("start-up")
    ('oklch(0.78 0.12 280)', 'oklch(0.5 0.07 55)')
    """
    number = zlib.crc32(re.sub(r"#\d+$", "", name).encode(errors="replace"))
    shade, hue = divmod(number % (len(_HUES) * len(_LIGHTNESS)), len(_HUES))
    return _OF_KINDS.get(name) or f"oklch({_LIGHTNESS[shade]} 0.12 {_HUES[hue]})"
