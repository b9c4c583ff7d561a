from _native.stage cimport StageIterator


cdef class Proxy(StageIterator):
    cdef object inner


cdef StageIterator open_source(source)
