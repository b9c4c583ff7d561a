from cpython.object cimport PyObject

from _native.stage cimport StageIterator


cdef class Combinator(StageIterator):
    cdef object source
    cdef StageIterator upstream

    cdef int open(self) except -1
