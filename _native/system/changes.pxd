from libc.stdint cimport uint64_t

from _native.system cimport platform


cdef struct ChangeCounter:
    uint64_t* value
    uint64_t idle_at


cdef ChangeCounter counter

cpdef void announce() noexcept


cdef inline uint64_t change_count() noexcept:
    return platform.load(counter.value)


cdef inline bint idle() noexcept:
    return change_count() == counter.idle_at
