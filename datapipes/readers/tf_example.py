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

_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5
_FIRST, _SECOND, _THIRD = (number << 3 | _BYTES for number in (1, 2, 3))
_WORTH_VECTORS = 48  # bytes
_TOP_BIT, _LOW_BITS = bytes(128) + b"\1" * 128, bytes(range(128)) * 2


class Malformed(Exception):
    pass


def parse(record: bytes) -> tuple[dict[str, bytes], dict[str, bytes]]:
    """The context and the feature lists by name, still encoded, so unwanted ones cost little."""
    maps: dict[int, dict[str, bytes]] = {_FIRST: {}, _SECOND: {}}
    for tag, message in _fields(record):
        if tag in maps:
            for entry in _repeated(message):
                parts = dict(_fields(entry))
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
    for tag, value in _fields(message):
        if tag in (_FIRST, _SECOND, _THIRD):
            if tag != kind:
                kind, content = tag, []
            content += _fields(value)
    if kind == _FIRST:
        return [value for tag, value in content if tag == _FIRST]
    # Numbers come packed in one field, or in a field each. Joined, both look packed.
    single = 1 << 3 | (_FIXED32 if kind == _SECOND else _VARINT)
    packed = b"".join([value for tag, value in content if tag in (_FIRST, single)])
    if kind == _THIRD:
        return _integers(packed)
    if len(packed) % 4:
        raise Malformed("a list of floats ends within a number")
    return numpy.frombuffer(packed, "<f4").astype("float32")


def _repeated(message: bytes) -> list[bytes]:
    return [value for tag, value in _fields(message) if tag == _FIRST]


def _fields(message: bytes) -> list[tuple[int, bytes]]:
    """Each field's tag and its bytes."""
    fields, at, end = [], 0, len(message)
    try:
        while at < end:
            tag, size = message[at], message[at + 1]
            if tag & 0x87 == _BYTES and size < 0x80:  # nearly every field
                at += 2
            elif tag & 0x87 == _BYTES and message[at + 2] < 0x80:
                size, at = size & 0x7F | message[at + 2] << 7, at + 3
            else:
                tag, at = _varint(message, at)
                if tag & 7 == _BYTES:
                    size, at = _varint(message, at)
                elif tag & 7 == _VARINT:
                    size = _varint(message, at)[1] - at
                elif tag & 7 in (_FIXED32, _FIXED64):
                    size = 4 if tag & 7 == _FIXED32 else 8
                else:
                    raise Malformed(f"a field has the unknown wire type {tag & 7}")
            if tag < 8:
                raise Malformed("a field has the number 0")
            fields.append((tag, message[at : (at := at + size)]))
    except IndexError:
        at = end + 1
    if at > end:
        raise Malformed("a field runs past the end of its message")
    return fields


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The number, and the position after it."""
    value = shift = 0
    while (byte := data[at]) > 0x7F:
        value |= (byte & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if shift > 63:
            raise Malformed("a number has more than 10 bytes")
    return value | byte << shift, at + 1


def _integers(packed: bytes) -> Any:
    if packed.isascii():
        return numpy.frombuffer(packed, "uint8").astype("int64")
    if packed[-1] > 0x7F:
        raise Malformed("a list of integers ends within a number")
    if len(packed) < _WORTH_VECTORS:
        values, at = [], 0
        while at < len(packed):
            value, at = _varint(packed, at)
            values.append(value & 0xFFFF_FFFF_FFFF_FFFF)
        return numpy.array(values, "uint64").view("int64")
    # A number's bytes have the top bit set, but for its last, which holds its highest seven bits.
    goes_on = packed.translate(_TOP_BIT)
    if b"\1" * 10 in goes_on:
        raise Malformed("a number has more than 10 bytes")
    bounds = (numpy.frombuffer(b"\0" + goes_on, "uint8") == 0).nonzero()[0]
    starts = bounds[:-1]
    shifts = 7 * (numpy.arange(len(packed)) - starts.repeat(bounds[1:] - starts))
    digits = numpy.frombuffer(packed.translate(_LOW_BITS), "uint8").astype("int64")
    return numpy.add.reduceat(digits << shifts, starts)
