"""Parses TensorFlow's `Example` and `SequenceExample` from protobuf's wire format.

    SequenceExample  1: context, a map to Feature     2: a map to a list of Features
    Feature          1: list of bytes   2: list of float32   3: list of int64

A map is a repeated field 1 of (1: key, 2: value), and a list is a repeated field 1. An Example is
a SequenceExample with only a context. The nesting is fixed and no length is trusted, so time and
memory are linear in the record's size.
"""

from __future__ import annotations

from typing import Any

import numpy

from _native.pipes.protobuf import Malformed, fields, integers

_VARINT, _BYTES, _FIXED32 = 0, 2, 5
_FIRST, _SECOND, _THIRD = (number << 3 | _BYTES for number in (1, 2, 3))


def parse(record: bytes) -> tuple[dict[str, bytes], dict[str, bytes]]:
    """The context and the feature lists by name, still encoded, so unwanted ones cost little."""
    maps: dict[int, dict[str, bytes]] = {_FIRST: {}, _SECOND: {}}
    for tag, message in fields(record):
        if tag in maps:
            for entry in _repeated(message):
                parts = dict(fields(entry))
                try:
                    maps[tag][parts.get(_FIRST, b"").decode()] = parts.get(_SECOND, b"")
                except UnicodeDecodeError:
                    raise Malformed("a feature's name is not UTF-8") from None
    return maps[_FIRST], maps[_SECOND]


def feature_list(message: bytes) -> list[Any]:
    return [feature(each) for each in _repeated(message)]


def feature(message: bytes) -> Any:
    """A list of bytes, or an array of float32 or int64."""
    kind = _FIRST
    content: list[tuple[int, bytes]] = []
    for tag, value in fields(message):
        if tag in (_FIRST, _SECOND, _THIRD):
            if tag != kind:
                kind, content = tag, []
            content += fields(value)
    if kind == _FIRST:
        return [value for tag, value in content if tag == _FIRST]
    # Numbers come packed in one field, or in a field each. Joined, both look packed.
    single = 1 << 3 | (_FIXED32 if kind == _SECOND else _VARINT)
    packed = b"".join([value for tag, value in content if tag in (_FIRST, single)])
    if kind == _THIRD:
        return numpy.frombuffer(integers(packed), "int64")
    if len(packed) % 4:
        raise Malformed("a list of floats ends within a number")
    return numpy.frombuffer(packed, "<f4").astype("float32")


def _repeated(message: bytes) -> list[bytes]:
    return [value for tag, value in fields(message) if tag == _FIRST]
