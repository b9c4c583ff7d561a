"""JSON text built a column at a time. Null stands for a value that is left out."""

from __future__ import annotations

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc


def concat(*parts: pa.Array | str) -> pa.Array:
    """Each row's parts in a row, integers as digits; null where any part is."""
    texts = [part if isinstance(part, str) else part.cast(pa.string()) for part in parts]
    return pc.binary_join_element_wise(*texts, "")


def quoted(texts: pa.Array) -> pa.Array:
    r"""
    >>> print(quoted(pa.array(['a "b"\n']))[0])
    "a \"b\"\u000a"
    """
    if pa.types.is_dictionary(texts.type):
        return quoted(texts.dictionary).take(texts.indices)
    if pc.any(pc.match_substring_regex(texts, r'[\x00-\x1f"\\]')).as_py():
        for char in '\\"':
            texts = pc.replace_substring(texts, char, f"\\{char}")
        for code in range(0x20):
            texts = pc.replace_substring(texts, chr(code), f"\\u{code:04x}")
    return concat('"', texts, '"')


def thousandths(counts: pa.Array) -> pa.Array:
    """Exactly, as a float would not be.

    >>> thousandths(pa.array([5, 1234567])).to_pylist()
    ['0.005', '1234.567']
    """
    return pc.binary_replace_slice(pc.ascii_lpad(counts.cast(pa.string()), 4, "0"), -3, -3, ".")


def encoded(column: pa.Array) -> pa.Array:
    """Integers, text, or lists of them.

    >>> encoded(pa.array([[[2, 3], []], None])).to_pylist()
    ['[[2,3],[]]', None]
    """
    if pa.types.is_integer(column.type):
        return column.cast(pa.string())
    if not pa.types.is_list(column.type):
        return quoted(column)
    lists = pa.ListArray.from_arrays(column.offsets, encoded(column.values).fill_null("null"))
    return pc.if_else(column.is_valid(), concat("[", pc.binary_join(lists, ","), "]"), None)


def objects(members: Mapping[str, pa.Array], rows: int) -> pa.Array:
    """An object for each row, from members that are JSON already.

    >>> objects({"a": pa.array(["1", None]), "b": pa.array(["2", None])}, 2).to_pylist()
    ['{"a":1,"b":2}', '{}']
    """
    parts = [concat(f',"{name}":', values) for name, values in members.items()]
    joined = pc.binary_join_element_wise(pa.repeat("", rows), *parts, "", null_handling="replace")
    return concat("{", pc.binary_replace_slice(joined, 0, 1, ""), "}")


def as_bytes(texts: pa.Array) -> bytes:
    """All the rows, end to end."""
    whole = pa.ListArray.from_arrays([0, len(texts)], texts.fill_null(""))
    return bytes(pc.binary_join(whole, "")[0].as_buffer())
