from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uintptr_t

from _native.system cimport platform
from _native.system.changes cimport idle
from _native.journal.writer cimport Key, Site
from _native.system.platform cimport likely, unlikely
from _native.recording.recorder cimport Pace


# Like `tp_iternext`: a new reference, or NULL with or without an exception. END also means no more.
ctypedef PyObject* (*Produce)(PyObject* target) noexcept

cdef enum:
    RESTING, RUNNING, WATCHED

cdef enum Manner:
    COMBINATOR  # finishes for good at its first error, as a generator does
    PROXY  # StopIteration is the end
    CALL  # StopIteration is an error like any other


cdef class Stage:
    cdef Site site
    cdef public object key_fn
    cdef public str name
    cdef public str scope
    cdef public tuple inputs
    cdef public bint keeps_keys
    cdef public bint quiet  # adds no note to exceptions
    cdef public bint aside  # outside any stage, its calls are still no steps of a loop
    cdef public bint marks_passes  # a call with the item 0 begins a pass
    cdef public str code_file  # its lines are timed as the program's are; None: no samples
    cdef public int64_t calls
    # What an iterator would keep, for stages that are called:
    cdef list held
    cdef Pace pace


cdef class StageIterator:
    cdef Produce produce
    cdef PyObject* target
    cdef Stage stage
    cdef int64_t item
    cdef int state
    cdef int while_running  # RUNNING if a second call must wait for the first
    cdef int at_rest  # WATCHED, if it is
    cdef PyObject* fresh  # the Thread, until anything has happened inside this call's span
    cdef list held  # user spans suspended with this iterator
    cdef Manner manner
    cdef Pace* pace
    cdef Pace own_pace
    cdef object stop

    # Of a pipe's iterator:
    cdef object pipe
    cdef object place  # where its pass stands; it hears of the end
    cdef bint over  # it has ended, failed or been closed
    cdef object scope, tap  # see `watch`
    cdef int64_t due

    cdef Key key
    cdef int64_t key_item
    cdef int keys_seen
    cdef bint key_counts
    cdef object __weakref__

    cdef int release(self) except -1
    cdef tuple inputs(self)


cdef struct Shared:
    PyObject* end
    uintptr_t stack_low  # the safe part of the C stack of the thread that last checked
    uintptr_t stack_room


cdef Shared shared
cdef object END

cdef bint refuse(StageIterator iterator) noexcept
cdef PyObject* watched(StageIterator iterator) noexcept
cdef PyObject* recorded(StageIterator iterator, PyObject* fresh) noexcept
cdef PyObject* stopped(StageIterator iterator, PyObject* result) noexcept
cdef void free_later(source) noexcept
cdef object raise_stop(StageIterator iterator)
cdef int set_own_key(StageIterator iterator, Key key, bint counts) except -1
cdef Key make_key(value)


cdef inline PyObject* advance(StageIterator iterator, PyObject* fresh) noexcept:
    """One call of a stage: a new reference to its item or to END, or NULL with an exception."""
    cdef PyObject* result
    cdef uintptr_t height = platform.stack_address() - shared.stack_low
    if unlikely(iterator.state) or unlikely(height > shared.stack_room):
        if refuse(iterator):
            return NULL
        if iterator.state == WATCHED:
            return watched(iterator)
    iterator.state = iterator.while_running
    result = iterator.produce(iterator.target) if idle() else recorded(iterator, fresh)
    iterator.state = iterator.at_rest
    if likely(result != NULL) and likely(result != shared.end):
        iterator.item += 1
        return result
    return stopped(iterator, result)
