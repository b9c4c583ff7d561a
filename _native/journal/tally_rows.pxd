from libc.stdint cimport int64_t

from _native.journal.writer cimport Journal


cdef int64_t* find(Journal journal, int64_t site, str name) noexcept
cdef int64_t* create(Journal journal, int64_t site, str name, str note, int count) except? NULL
cdef int64_t length(int64_t* values) noexcept
cdef int store(Journal journal, int64_t site, str name, list numbers, bint add) except -1
