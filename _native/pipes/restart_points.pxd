cimport cython
from libc.stdint cimport int64_t, uint64_t

from _native.system.platform cimport low_bit, unlikely


cdef struct Point:
    int64_t given
    int64_t taken
    uint64_t ordinal


@cython.final
cdef class RestartPoints:
    cdef public int64_t given
    cdef public int64_t taken
    cdef uint64_t count
    cdef Py_ssize_t ring
    cdef Py_ssize_t room
    cdef Point* marks
    cdef dict extras
    cdef tuple first

    cdef int grow(self) except -1
    cdef int add_with(self, int64_t given, int64_t taken, extra) except -1


cdef inline Py_ssize_t add(RestartPoints self, int64_t given, int64_t taken) except -1:
    """Every second mark goes into one ring, every fourth into the next, and so on."""
    cdef uint64_t ordinal = self.count + 1
    cdef int level = low_bit(ordinal)
    cdef Py_ssize_t slot = level * self.ring + (ordinal >> level >> 1 & self.ring - 1)
    if unlikely(slot >= self.room):
        self.grow()
    self.count, self.marks[slot] = ordinal, Point(given, taken, ordinal)
    return slot
