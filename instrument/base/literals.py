"""Python source without its strings and comments, where people write their tokens.

`tokenize` would take many times as long as a sample of lines may cost, and refuses a fragment.
"""

from __future__ import annotations

import re

_LONG_NUMBER = r"(?<![\w.])(?:0[xX][\da-fA-F_]{9,}|\d{10,})"
_OPENING = rf"""#[^\n]*|'''|\"\"\"|'|"|{_LONG_NUMBER}"""
_FORMATTED = r"(?i)(?<!\w)(?:[ft]r?|r[ft])$"
_IN_TEXT = r"""(?s)\\[^{]|\{\{?|['"\n]"""
# A quote that pads a value, as in `{n:'>9}`, opens no string.
_IN_FIELD = r""":['"][<>^=]|'(?:\\.|[^'\\\n])*'|"(?:\\.|[^"\\\n])*"|[{}]"""


def without_literals(source: str) -> str:
    """Each line keeps its number and its code. A string becomes "..." on each of its lines.

    >>> print(without_literals("get(url, token=f'a{b}', tries=3)  # or c"))
    get(url, token=f"...", tries=3)
    """
    kept, done, opening = [], 0, re.compile(_OPENING)
    while found := opening.search(source, done):
        start, code = found.start(), source[done : found.start()]
        if found[0][0] == "#":
            kept.append(code.rstrip(" \t"))
            done = found.end()
        elif found[0][0].isdigit():
            kept += code, "..."
            done = found.end()
        else:
            is_formatted = re.search(_FORMATTED, code[-3:]) is not None
            done = _end_of_string(source, found.end(), found[0], is_formatted)
            kept += code, "\n".join(['"..."'] * (source.count("\n", start, done) + 1))
    return "".join(kept) + source[done:]


def _end_of_string(source: str, at: int, quote: str, is_formatted: bool) -> int:
    in_text, in_field, depth = re.compile(_IN_TEXT), re.compile(_IN_FIELD), 0
    while found := (in_field if depth else in_text).search(source, at):
        at = found.end()
        if is_formatted and found[0] in ("{", "}"):
            depth += 1 if found[0] == "{" else -1
        elif not depth and source.startswith(quote, found.start()):
            return found.start() + len(quote)
        elif found[0] == "\n" and len(quote) == 1:  # it was never closed
            return found.start()
    return len(source)
