"""Iterators that count a pass's items, or pass over those that a resumed one does not need."""

cimport cython
from libc.stdint cimport int64_t

from _native.system cimport platform
from _native.pipes.combinators cimport Combinator, pull
from _native.pipes.restart_points cimport RestartPoints
from _native.system.platform cimport owned
from _native.stages.stage cimport END, Produce


@cython.final
cdef class Counted(Combinator):
    """Counts its items as `marks.given` if they are an `output`, and else as `marks.taken`."""

    cdef RestartPoints marks
    cdef int64_t* counter

    def __cinit__(self, source, RestartPoints marks not None, bint output):
        self.marks, self.produce = marks, <Produce>next_counted
        self.counter = &marks.given if output else &marks.taken


cdef object next_counted(Counted self):
    item = owned(pull(self))
    self.counter[0] += item is not END
    return item


@cython.final
cdef class Select(Combinator):
    """Of items numbered from `first`, yields those in `wanted`, and all from `start` on.

    `discard` gets the others. `too_short` is called if the source ends before `start`.
    """

    cdef int64_t position, upcoming, start
    cdef object wanted, discard, too_short

    def __cinit__(self, source, int64_t first, wanted, int64_t start, discard, too_short):
        self.position, self.wanted, self.start = first, iter(wanted), start
        self.upcoming = next(self.wanted, start)
        self.discard, self.too_short, self.produce = discard, too_short, <Produce>next_selected


cdef object next_selected(Select self):
    while (item := owned(pull(self))) is not END:
        self.position += 1
        if self.position > self.start:
            return item
        if self.position > self.upcoming:
            self.upcoming = next(self.wanted, self.start)
            return item
        if type(item) is not int and type(item) is not str:
            self.discard(item)
        platform.check_signals()
    if self.position < self.start:
        self.too_short(self.position)
    return END
