"""Times the code that wraps a loader, between two of the loader's calls, with a profile hook."""

cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_DECREF
from libc.stdint cimport int64_t

from _native.system cimport clock
from _native.system.changes cimport idle
from _native.lines.hooking cimport (
    PyFrame_GetCode, PyFrameObject, PyTrace_CALL, PyTrace_RETURN, profile_function, set_profile,
)

import sys


cdef extern from "Python.h":
    bint PyFloat_CheckExact(PyObject* value)

cdef enum:
    MOST = 8
    DEEPEST = 32
    EVENTS_BETWEEN_CHECKS = 64


def is_hook_free():
    """`sys.getprofile()` does not show a profiler that is written in C and has no object."""
    return profile_function() == NULL


@cython.final
cdef class Stopwatch:
    """`codes` are running now, outermost first. It takes itself off after `limit_ns`."""

    cdef tuple codes
    cdef int stack[DEEPEST]
    cdef int depth
    cdef int64_t inside[MOST]
    cdef int64_t began, since, deadline, events
    cdef bint running
    cdef readonly bint trained  # a wrapper ran a backward pass, or the outermost gave a number
    cdef readonly bint ran_a_module

    def __cinit__(self, tuple codes not None, int64_t limit_ns):
        self.codes = codes[:MOST]
        self.depth = len(self.codes)
        for index in range(self.depth):
            self.stack[index] = index
        self.began = self.since = clock.now()
        self.deadline, self.running = self.began + limit_ns, True
        set_profile(on_event, <PyObject*>self)

    def __call__(self, frame, event, argument):
        """Reached only if the program saves `sys.getprofile()` and puts it back."""
        self.take_off()

    def stop(self):
        """The time since it began and in each of the codes; None if the hook was replaced."""
        cdef bint whole = not self.running or sys.getprofile() is self
        self.take_off()
        if not whole:
            return None
        return clock.now() - self.began, [self.inside[i] for i in range(len(self.codes))]

    cdef int take_off(self) except -1:
        if self.running:
            self.credit()
        self.running = False
        if sys.getprofile() is self:
            set_profile(NULL, NULL)
        return 0

    cdef void credit(self) noexcept:
        cdef int64_t now = clock.now()
        if self.depth:
            self.inside[self.stack[self.depth - 1]] += now - self.since
        self.since = now

    cdef int see(self, code, int what, PyObject* value) except -1:
        for index in range(len(self.codes)):
            if self.codes[index] is not code:
                continue
            self.credit()
            if what == PyTrace_CALL and self.depth < DEEPEST:
                self.stack[self.depth] = index
                self.depth += 1
            elif what == PyTrace_RETURN and self.depth:
                self.depth -= 1
                self.trained |= self.depth == 0 and value != NULL and PyFloat_CheckExact(value)
            return 0
        if self.depth and what == PyTrace_CALL:
            name = code.co_name
            self.trained |= name == "backward"
            self.ran_a_module |= name == "_call_impl"
        self.events += 1
        if self.events % EVENTS_BETWEEN_CHECKS == 0 and (idle() or clock.now() > self.deadline):
            self.take_off()
        return 0


cdef int on_event(PyObject* target, PyFrameObject* frame, int what, PyObject* value) noexcept:
    if what != PyTrace_CALL and what != PyTrace_RETURN:
        return 0
    cdef Stopwatch stopwatch = <Stopwatch>target  # owned, as it may take itself off
    code = <object>PyFrame_GetCode(frame)
    Py_DECREF(code)
    stopwatch.see(code, what, value)
    return 0
