cimport cython
from libc.stdint cimport uint64_t


cdef struct Held:
    int fd  # -1 for none
    uint64_t device
    uint64_t inode


cdef Held hold(int fd) noexcept
cdef int checked(Held* held) noexcept
cdef void release(Held* held) noexcept


@cython.final
cdef class Descriptor:
    cdef Held held
    cdef bytes path

    cdef int get(self) noexcept
    cdef void drop(self) noexcept
