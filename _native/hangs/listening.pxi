# Hears the exceptions that a stuck call swallows, by tracing its thread for a while.
# Part of watchdog.pyx. A second thread switches that on, as the GIL may never come free.

from cpython.pystate cimport PyFrameObject, Py_tracefunc

from _native.lines.hooking cimport set_trace
from _native.system.errors cimport pass_on_interrupt


cdef extern from "looks.h":
    int PyTrace_EXCEPTION
    bint hand_over_trace "ps_hand_over_trace"(PyThreadState* to) noexcept


cdef enum:
    # A traced line takes some 50 ns longer, so listening slows a long call by about 1%.
    STALL_NS_PER_EVENT = 5000
    EVENTS_PER_EXCEPTION = 100


cdef void begin_listening(void* done) noexcept nogil:
    with gil:
        while hand_over():
            pass
        set_trace(NULL)
    lock()
    (<bint*>done)[0] = True
    unlock()


cdef bint hand_over() noexcept:
    """To one thread that waits for it. A debugger's or a sampler's trace function stays."""
    set_trace(<Py_tracefunc>on_event)
    lock()
    cdef Watch* watch = watches
    while watch != NULL and not watch.wants_listener:
        watch = watch.older
    if watch != NULL:
        watch.wants_listener = False
        if not hand_over_trace(watch.state):
            watch.listen_at = 0
    unlock()
    return watch != NULL


cdef int on_event(PyObject* unused, PyFrameObject* frame, int what, PyObject* value) except -1:
    cdef Watched watched = of_this_thread()
    try:
        if watched is not None and watched.hear(<object>frame, what, value):
            return 0
    except Exception as error:
        pass_on_interrupt(error)
    if watched is not None and mark_of(&watched.watch) != watched.listener_mark:
        watched.listener = None
    set_trace(NULL)
    return 0
