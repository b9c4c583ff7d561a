from cpython.object cimport PyObject

from _native.system.platform cimport unlikely
from _native.stages.stage cimport StageIterator, advance


cdef class Combinator(StageIterator):
    cdef object source
    cdef StageIterator upstream

    cdef int open(self) except -1


cdef inline PyObject* pull(Combinator self) except? NULL:
    """The source's next item, for `owned`."""
    if unlikely(self.upstream is None):
        self.open()
    cdef PyObject* fresh = self.fresh
    self.fresh = NULL
    return advance(self.upstream, fresh)
