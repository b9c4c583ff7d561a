"""Times the garbage collector, whose pauses are no fault of the sample that they strike."""

from cpython.object cimport PyObject
from libc.stdint cimport int64_t

from _native.system cimport clock
from _native.system.changes cimport idle
from _native.recording.recorder cimport Frame, Thread, set_apart, this_thread


cdef extern from "collector.h":
    Py_ssize_t ps_objects_until_full_collection() noexcept

cdef enum:
    NOTABLE_NS = 100_000

cdef int64_t began = 0  # collections never overlap


def objects_until_full_collection():
    """How many more have to survive before the next one. Very many from Python 3.14 on."""
    return ps_objects_until_full_collection()


def on_collection(str phase, dict info):
    """For `gc.callbacks`."""
    global began
    cdef PyObject* found = NULL if idle() else this_thread()
    cdef int64_t start = began
    began = 0
    if found == NULL or not (<Thread>found).stage_depth:
        return
    if phase == "start":
        began = clock.now()
        return
    cdef Thread thread = <Thread>found
    cdef Frame* frame = &thread.frames[thread.stage_depth]
    cdef int64_t ns = max(0, clock.now() - start) if start else 0
    thread.gc_ns += ns
    if ns > NOTABLE_NS:
        set_apart(frame, ns)
    if not thread.first:
        frame.totals.sums.gc_ns += ns
        if info.get("generation") == 2:
            frame.totals.sums.full_gcs += 1
            frame.totals.sums.full_gc_ns += ns
