cimport cython
from libc.stdint cimport int64_t


@cython.final
cdef class Ambient:
    cdef readonly bint enabled
    cdef readonly bint background
    cdef readonly dict tags
    cdef bytes tags_json
    cdef readonly object carried
    cdef readonly int64_t parent_id
    cdef int64_t since
    # Set while the parent is a span of this very task, whose self time its children reduce.
    cdef object parent
    cdef void* context

    cdef Ambient copy(self)


cdef object variable
cdef Ambient current()
