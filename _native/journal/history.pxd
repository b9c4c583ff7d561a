cimport cython
from libc.stdint cimport int64_t, uint8_t

from _native.journal.arena cimport Arena
from _native.journal.layout cimport COUNTERS_IN_HISTORY, MOMENTS, Column, Moments, Totals


cdef struct Tracked:
    Totals* totals
    Column* columns[COUNTERS_IN_HISTORY]  # NULL until the counter leaves 0


@cython.final
@cython.no_gc
cdef class History:
    cdef Arena arena
    cdef Moments* stored
    cdef uint8_t order[MOMENTS]  # the places in use, oldest first
    cdef int count
    cdef int pass_count
    cdef Tracked* tracked
    cdef int tracked_count
    cdef bint incomplete
    cdef int64_t room  # bytes that columns may still take

    cdef int track(self, Totals* totals) except -1
    cdef void adopt(self, Moments* stored) noexcept
    cdef void adopt_column(self, Column* column) noexcept
    cdef int64_t interval(self, int64_t now) noexcept
    cdef bint note(self, int64_t now, int64_t begins) except -1
    cdef int give_up_a_place(self, int64_t now) noexcept
    cdef int copy_counters(self, Tracked* site, int place) except -1
