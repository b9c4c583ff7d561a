cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t

from _native.journal.writer cimport Journal
from _native.journal.layout cimport Totals
from _native.recording.recorder cimport Thread


cdef enum:
    ROWS = 512
    DEEPEST_CALL = 96
    DEEPEST_STAGE = 24


cdef struct Row:  # a line of one stage; with no file, the stage's time outside its lines
    Totals* totals  # NULL while the row is free
    PyObject* file
    PyObject* member
    int line
    int hit_ns  # what tracing adds each time that the line runs
    int64_t hits
    int64_t calls
    int64_t ns
    int64_t slowed_ns  # the part of that which tracing is estimated to have added


cdef struct Position:  # where the thread is, as far as the tracer cares
    Row* row
    PyObject* file  # NULL in code whose lines are not timed
    PyObject* member  # the transform that a chain is running
    bint in_chain
    bint in_library  # the row is a library's line, so the functions under it are timed too
    PyObject* function  # the code of such a function
    int64_t began  # the row's time when that was called


cdef struct Level:  # a stage's call
    Totals* totals
    PyObject* file
    Position outer
    int depth
    int64_t slowed_ns


@cython.final
@cython.no_gc
cdef class Tracer:
    cdef Thread thread
    cdef Journal journal
    cdef list kept  # what the rows and levels borrow
    cdef dict functions  # by row, module and code: the time and the depth
    # It times inner stages, and what a library's lines call. Not once a sample has been spoilt.
    cdef bint is_thorough
    cdef Row rows[ROWS]
    cdef int row_count
    cdef Position here
    cdef Position callers[DEEPEST_CALL]
    cdef int depth
    cdef Level levels[DEEPEST_STAGE]
    cdef int level_count
    cdef int64_t since
    cdef int64_t credit_ns
    cdef int64_t slowed_ns
    cdef int64_t switching_ns
    cdef object untraced  # the code or stage that runs with tracing off, if any
    cdef bint fresh  # no line has begun since a timed function did
    cdef bint spoilt
    cdef bint saw_compiler

    cdef void start(self, Thread thread, str file, int64_t credit_ns) noexcept
    cdef void enter(self, str file) noexcept
    cdef int64_t leave(self) noexcept
    cdef bint pause(self, during) noexcept
    cdef void go_on(self) noexcept
    cdef void stop(self) noexcept
    cdef void give_up(self) noexcept
    cdef int64_t now(self) noexcept
    cdef void settle(self) noexcept
    cdef Row* row(self, PyObject* file, int line) noexcept
    cdef int called(self, frame) except -1
    cdef int run_untraced(self, frame, code) except -1
    cdef int function_returns(self, frame) except -1
    cdef int begins_line(self, frame) except -1


cdef bint may_trace() except -1
