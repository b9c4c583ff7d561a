cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint64_t

from _native.recording.ambient cimport Ambient
from _native.journal.writer cimport Author, Journal, Site
from _native.recording.observation cimport Observation
from _native.recording.recorder cimport Frame, Thread


@cython.final
cdef class Progress:
    cdef Frame frame
    cdef Author author
    cdef int64_t start
    cdef int64_t active_ns
    cdef int64_t children_ns
    cdef int64_t step
    cdef int flags
    cdef uint64_t context_version
    cdef Ambient outer
    cdef Observation observation
    cdef list held
    cdef list nested
    cdef int64_t handle
    cdef int pending
    cdef int outcome
    cdef str error
    cdef Site site
    cdef str scope
    cdef bint may_await
    cdef bint clears_above
    cdef int64_t item
    cdef int64_t loop_ns


@cython.final
cdef class Span:
    cdef readonly str name
    cdef object args
    cdef Journal journal
    cdef bytes tags
    cdef Progress progress
    cdef PyObject* thread
    cdef int depth
    cdef int state
    cdef int blocks
    cdef void* entered_in

    cdef Progress more(self)
    cdef Span enter(self)
    cdef Span enter_again(self)
    cdef int exit(self, kind) except -1
    cdef int open(self, bint stacked, tuple inputs) except -1
    cdef void stack(self, Thread thread, Site site, int64_t id) noexcept
    cdef int start(self, Thread thread, Site site, bint stacked, tuple inputs) except -1
    cdef void lifted(self, Frame* frame, Thread thread, int64_t now, bint suspend) noexcept
    cdef void add_child(self, int64_t duration) noexcept
    cdef int leave_stack(self) except -1
    cdef int leave_task(self) except -1
    cdef int leave_block(self, kind) except -1
    cdef int finish(self, int outcome, str error) except -1
    cdef int restack(self, Thread thread) except -1


cdef int restack_all(list spans, Thread thread) except -1
