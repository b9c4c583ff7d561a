"""What Python code learns of a span, and adds to it: observers, probes, notes and failures."""

cimport cython
from cpython.object cimport PyObject

from _native.system.errors cimport pass_on_interrupt
from _native.journal.layout cimport CANCELLED, ERROR, MEMORY
from _native.recording.recorder cimport call_hook, this_thread

from _native.journal.writer import MAX_NOTES_BYTES

OUTCOMES = ("ok", "exhausted", "error", "cancelled", "open")


@cython.final
cdef class Observation:
    """A span as the listener of observers and probes sees it."""

    cdef int tell(self, str event) except -1:
        cdef PyObject* found = this_thread()
        if found == NULL:
            return 0
        cdef Thread thread = <Thread>found
        cdef bint busy = thread.busy
        thread.busy, thread.fast_at = True, 0  # what a listener does is not recorded
        try:
            getattr(self.listener, event)(self)
        finally:
            thread.busy = busy
            self.inputs = self.result = None
        return 0

    cdef int start(self, Thread thread, tuple inputs) except -1:
        self.listener, self.tags, self.inputs = thread.listener, thread.ambient.tags, inputs
        return self.tell("start")

    cdef int abandon(self) except -1:
        """The profile closed while the span began. Every start is owed an end."""
        self.outcome = OUTCOMES[CANCELLED]
        return self.tell("end")

    cdef int end(self, Frame* frame, int64_t duration, int outcome, str error, result) except -1:
        self.outcome, self.error, self.duration_ns = OUTCOMES[outcome], error, duration
        self.result = result
        self.tell("end")
        if self.memory is not None:
            frame.memory_bytes = self.memory[0]
            frame.flags |= MEMORY
            frame.totals.sums.memory_bytes += frame.memory_bytes
            frame.totals.sums.self_memory_bytes += <int64_t>self.memory[1]
        return 0


cdef bytes encode_notes(dict notes, str error):
    if error is not None:
        notes = {**(notes or {}), "error": error}
    return call_hook("encode_notes", (notes, MAX_NOTES_BYTES)) if notes else None


cdef int outcome_of(kind) noexcept:
    """The outcome of a span left by an exception of type `kind`."""
    return ERROR if issubclass(kind, Exception) else CANCELLED


cdef int report(error) except -1:
    pass_on_interrupt(error)
    try:
        call_hook("failed", (error,))
    except Exception as failure:  # near the recursion limit even this fails
        pass_on_interrupt(failure)
    return 0
