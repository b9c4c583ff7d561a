"""Protobuf's wire format, which TFRecord files hold. No length is trusted."""

from libc.stdint cimport uint64_t
from libc.string cimport memcpy

cdef enum:
    VARINT = 0
    FIXED64 = 1
    BYTES = 2
    FIXED32 = 5

cdef str RUNS_PAST = "a field runs past the end of its message"


class Malformed(Exception):
    pass


cdef struct Cursor:
    const unsigned char* at
    const unsigned char* end


cdef inline Cursor cursor_over(bytes data) noexcept:
    cdef const unsigned char* start = data
    return Cursor(start, start + len(data))


cdef inline int read_varint(Cursor* cursor, uint64_t* value) except -1:
    cdef int shift
    value[0] = 0
    for shift in range(0, 70, 7):
        if cursor.at == cursor.end:
            raise Malformed(RUNS_PAST)
        value[0] |= <uint64_t>(cursor.at[0] & 0x7F) << shift
        cursor.at += 1
        if cursor.at[-1] < 0x80:
            return 0
    raise Malformed("a number has more than 10 bytes")


def fields(bytes message not None):
    """Each field's tag and its bytes."""
    cdef Cursor cursor = cursor_over(message), ahead
    cdef uint64_t tag, size
    cdef list found = []
    while cursor.at < cursor.end:
        read_varint(&cursor, &tag)
        if tag & 7 == BYTES:
            read_varint(&cursor, &size)
        elif tag & 7 == VARINT:
            ahead = cursor
            read_varint(&ahead, &size)
            size = ahead.at - cursor.at
        elif tag & 7 == FIXED32 or tag & 7 == FIXED64:
            size = 4 if tag & 7 == FIXED32 else 8
        else:
            raise Malformed(f"a field has the unknown wire type {tag & 7}")
        if tag < 8:
            raise Malformed("a field has the number 0")
        if size > <uint64_t>(cursor.end - cursor.at):
            raise Malformed(RUNS_PAST)
        found.append((tag, cursor.at[:size]))
        cursor.at += size
    return found


def integers(bytes packed not None):
    """Packed varints, as the memory of an int64 array."""
    cdef Cursor cursor = cursor_over(packed)
    cdef Py_ssize_t count = 0, index
    cdef uint64_t value
    if packed and cursor.end[-1] > 0x7F:
        raise Malformed("a list of integers ends within a number")
    for index in range(len(packed)):
        count += cursor.at[index] < 0x80
    memory = bytearray(8 * count)
    cdef char* values = memory
    for index in range(count):
        read_varint(&cursor, &value)
        memcpy(values + 8 * index, &value, 8)
    return memory
