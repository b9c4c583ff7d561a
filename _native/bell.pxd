from libc.stdint cimport uint64_t

from _native cimport platform


cdef struct Bell:
    uint64_t* rings
    uint64_t idle_at


cdef Bell bell

cpdef void ring() noexcept


cdef inline uint64_t rings() noexcept:
    return platform.load(bell.rings)


cdef inline bint idle() noexcept:
    return rings() == bell.idle_at
