"""A shuffle in a sliding buffer, which knows how far back its oldest item came from."""

cimport cython
from cpython.list cimport PyList_GET_SIZE
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.stdint cimport int64_t

from _native.system cimport platform
from _native.pipes.combinators cimport Combinator, pull
from _native.pipes.restart_points cimport RestartPoints, add
from _native.system.platform cimport owned
from _native.stages.stage cimport END, Produce


@cython.final
cdef class Shuffle(Combinator):
    """Draws from `getrandbits` as `random.randrange` does, so a seed gives torch's order.

    `oldest` gets marks of the earliest input that the buffer holds, and `draws` of how many random
    words have been used. With each mark, `keep` hears of all the inputs that it holds.
    """

    cdef readonly list buffer
    cdef readonly int64_t words
    cdef int64_t* origins
    cdef Py_ssize_t size, room
    cdef int64_t given, taken, due
    cdef RestartPoints oldest, draws
    cdef object getrandbits, keep
    cdef bint drained

    def __cinit__(
        self, source, Py_ssize_t size, getrandbits,
        RestartPoints oldest=None, RestartPoints draws=None, keep=None,
    ):
        self.buffer, self.size, self.getrandbits, self.keep = [], size, getrandbits, keep
        self.oldest, self.draws, self.produce = oldest, draws, <Produce>next_shuffle
        if oldest is None or draws is None:
            self.due = -1

    def __dealloc__(self):
        PyMem_Free(self.origins)

    def go_on(self, items, origins, int64_t given, int64_t taken, int64_t words):
        """Before the first item: be as a shuffle that has given and taken so many."""
        for item, origin in zip(items, origins):
            self.hold(item, origin)
        self.given, self.taken, self.words = given, taken, words
        if self.due >= 0:
            self.due = given
        return self

    cdef int release(self) except -1:
        Combinator.release(self)
        self.buffer = None
        return 0

    cdef int hold(self, item, int64_t origin) except -1:
        cdef Py_ssize_t count = len(self.buffer)
        cdef void* origins
        if count == self.room:
            origins = PyMem_Realloc(self.origins, (2 * count + 8) * sizeof(int64_t))
            if origins == NULL:
                raise MemoryError()
            self.origins, self.room = <int64_t*>origins, 2 * count + 8
        self.origins[count] = origin
        self.buffer.append(item)
        return 0

    cdef int note(self) except -1:
        cdef int64_t earliest = self.taken
        cdef Py_ssize_t index
        for index in range(PyList_GET_SIZE(self.buffer)):
            earliest = min(earliest, self.origins[index])
        add(self.oldest, self.given, earliest)
        add(self.draws, self.given, self.words)
        self.due += 1 + self.size // 8
        if self.keep is not None:
            held = [self.origins[index] for index in range(PyList_GET_SIZE(self.buffer))]
            self.keep(self.given, self.taken, held)
        return 0

    cdef Py_ssize_t pick(self) except -1:
        cdef Py_ssize_t count = len(self.buffer), index = count
        cdef int width = platform.top_bit(count) + 1
        bits = <object>width
        while index >= count:
            index = self.getrandbits(bits)
            self.words += (width + 31) >> 5
        return index


cdef object next_shuffle(Shuffle self):
    cdef Py_ssize_t index
    while not self.drained:
        item = owned(pull(self))
        if item is END:
            self.drained = True
        elif len(self.buffer) < self.size:
            self.hold(item, self.taken)
            self.taken += 1
        else:
            index = self.pick()
            item, self.buffer[index] = self.buffer[index], item
            self.origins[index] = self.taken
            self.taken += 1
            self.given += 1
            if 0 <= self.due <= self.given:
                self.note()
            return item
    return self.buffer.pop(self.pick()) if self.buffer else END
