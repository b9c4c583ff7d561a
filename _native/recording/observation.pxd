cimport cython
from libc.stdint cimport int64_t

from _native.recording.recorder cimport Frame, Thread


@cython.final
cdef class Observation:
    cdef readonly str name
    cdef readonly str scope
    cdef readonly int64_t id
    cdef readonly dict tags
    cdef readonly object stage
    cdef readonly tuple inputs
    cdef readonly object result
    cdef readonly str outcome
    cdef readonly str error
    cdef readonly int64_t duration_ns
    cdef public dict notes
    cdef public object memory
    cdef public object state
    cdef object listener

    cdef int start(self, Thread thread, tuple inputs) except -1
    cdef int end(self, Frame* frame, int64_t duration, int outcome, str error, result) except -1
    cdef int abandon(self) except -1
    cdef int tell(self, str event) except -1


cdef bytes encode_notes(dict notes, str error)
cdef int outcome_of(kind) noexcept
cdef int report(error) except -1
