from libc.stdint cimport int64_t

from _native.system.descriptors cimport Descriptor
from _native.journal.layout cimport Entry, Header


cdef struct Extent:
    char* start
    int64_t size


cdef void watch_mappings() noexcept


cdef class Arena:
    cdef Header* header
    cdef Extent* extents
    cdef int count
    cdef int64_t used  # of the last extent
    cdef int64_t size
    cdef Descriptor file
    cdef readonly int error

    cdef bint extend(self, int64_t needed) noexcept
    cdef Entry* reserve(self, int64_t size) except NULL
    cdef int adopt(self, int64_t size) except -1
    cdef void disown(self) noexcept
    cdef bytes copy(self)
