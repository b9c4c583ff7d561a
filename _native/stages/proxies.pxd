from _native.journal.writer cimport Key
from _native.stages.stage cimport Stage, StageIterator


cdef class Proxy(StageIterator):
    cdef object inner


cdef StageIterator open_source(source)
cdef object next_as_span(Stage stage, function, iterator)
cdef Key index_key(index)
