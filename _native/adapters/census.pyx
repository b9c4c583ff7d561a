"""How often an even sample of a pass's indices or samples came, in a few kilobytes.

It keeps the smallest digests. So every process keeps the same ones, and theirs can be compared.
"""

cimport cython
from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBuffer_Release, PyObject_GetBuffer
from cpython.unicode cimport PyUnicode_DATA, PyUnicode_GET_LENGTH, PyUnicode_KIND
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memmove

cdef enum:
    KEPT = 512
    COUNT_BITS = 8  # the lowest of an entry
    MOST_TIMES = 255
    WHOLE_BYTES = 2048  # of more, a few words stand for all
    WORDS = 61
    MOST_MEMBERS = 1024
    DEEPEST = 4

MOST_KEPT = KEPT


class Unknown(Exception):
    """Two such values may differ in a way that cannot be seen."""


cdef inline uint64_t mixed(uint64_t state, uint64_t word) noexcept:
    state = (state ^ word) + 0x9E3779B97F4A7C15ULL
    state = (state ^ (state >> 32)) * 0xD6E8FEB86659FD93ULL
    state = (state ^ (state >> 32)) * 0xD6E8FEB86659FD93ULL
    return state ^ (state >> 32)


cdef uint64_t of_bytes(const char* data, Py_ssize_t size) noexcept:
    cdef uint64_t state = mixed(1, size), word
    cdef Py_ssize_t at = 0, step = 8 if size <= WHOLE_BYTES else size // WORDS // 8 * 8
    while at + 8 <= size:
        memcpy(&word, data + at, 8)
        state, at = mixed(state, word), at + step
    word, step = 0, min(size, 8)
    if step:
        memcpy(&word, data + size - step, step)
    return mixed(state, word)


@cython.final
cdef class Census:
    """`tensor` is torch's class. None of the samples' code runs, if torch's modes are off."""

    cdef readonly int64_t count, highest
    cdef readonly int64_t descents  # indices that were lower than the one before
    cdef int64_t last
    cdef uint64_t sequence
    cdef int size
    cdef uint64_t entries[KEPT]
    cdef object tensor

    def __init__(self, tensor=None):
        self.tensor = tensor

    @property
    def order(self):
        """A digest of all so far, in their order."""
        return self.sequence >> 11

    def kept(self):
        """In ascending order, each a digest times 256 and how often it came."""
        return [self.entries[at] for at in range(self.size)]

    def add_indices(self, list indices not None):
        cdef int64_t number
        for index in indices:
            if type(index) is not int and not is_numpys(index, "numerator"):
                raise Unknown
            number = index
            self.descents += number < self.last
            self.last, self.highest = number, max(self.highest, number)
            self.add(mixed(0, number))

    def add_samples(self, list samples not None):
        for sample in samples:
            # A key of webdataset's tells a sample whatever is done to it.
            if type(sample) is dict and type((<dict>sample).get("__key__")) is str:
                sample = (<dict>sample)["__key__"], (<dict>sample).get("__url__")
            self.add(self.digest(sample, DEEPEST))

    cdef void add(self, uint64_t digest) noexcept:
        cdef uint64_t entry = digest >> (COUNT_BITS + 1) << COUNT_BITS
        cdef int low = 0, high = self.size, middle
        self.count += 1
        self.sequence = mixed(self.sequence, digest)
        if self.size == KEPT and entry > self.entries[KEPT - 1]:
            return
        while low < high:
            middle = (low + high) // 2
            if self.entries[middle] < entry:
                low = middle + 1
            else:
                high = middle
        if low < self.size and self.entries[low] - entry <= MOST_TIMES:
            self.entries[low] += self.entries[low] - entry < MOST_TIMES
            return
        self.size += self.size < KEPT
        memmove(self.entries + low + 1, self.entries + low, (self.size - low - 1) * 8)
        self.entries[low] = entry + 1

    cdef uint64_t digest(self, value, int depth) except? 0:
        cdef type kind = type(value)
        cdef uint64_t state = 2
        cdef Py_buffer view
        if kind is int or kind is bool or (kind is float and value == value):
            return mixed(3, hash(value))
        if value is None or kind is float:
            return 4
        if kind is str:
            return of_bytes(
                <char*>PyUnicode_DATA(value), PyUnicode_GET_LENGTH(value) * PyUnicode_KIND(value)
            )
        if kind is bytes:
            return of_bytes(<bytes>value, len(<bytes>value))
        if kind is self.tensor:
            return of_tensor(value)
        if depth and issubclass(kind, dict):
            value = list(dict.values(value))
            kind = list
        if depth and issubclass(kind, tuple):
            value = list(tuple.__iter__(value))
            kind = list
        if depth and kind is list:
            for member in (<list>value)[:MOST_MEMBERS]:
                state = mixed(state, self.digest(member, depth - 1))
            return state
        if not is_numpys(value, "dtype") or value.dtype.hasobject:
            raise Unknown
        PyObject_GetBuffer(value, &view, PyBUF_C_CONTIGUOUS)
        state = of_bytes(<char*>view.buf, view.len)
        PyBuffer_Release(&view)
        return state


cdef bint is_numpys(value, str attribute) except -1:
    return type(value).__module__ == "numpy" and hasattr(type(value), attribute)


cdef uint64_t of_tensor(value) except? 0:
    """A sparse one raises a RuntimeError."""
    if not value.is_cpu or value.is_nested or value.is_quantized or not value.is_contiguous():
        raise Unknown
    cdef size_t address = value.data_ptr()
    cdef Py_ssize_t size = value.nbytes
    if size and not address:
        raise Unknown
    return of_bytes(<char*>address, size)
