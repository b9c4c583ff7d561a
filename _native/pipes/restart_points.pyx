"""Points of a pass from which it can start again. Recent ones are dense, and old ones sparse."""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.string cimport memset


@cython.final
cdef class RestartPoints:
    """`given` and `taken` count a stage's output and input. `ring` is a power of two.

    The way back from a position to its restart point is at most about 1/`ring` of the way to now.
    """

    def __cinit__(self, int64_t given=0, int64_t taken=0, extra=None, Py_ssize_t ring=32):
        self.given, self.taken, self.ring = given, taken, ring
        self.first, self.extras = (given, taken, extra), {}

    def __dealloc__(self):
        PyMem_Free(self.marks)

    cdef int grow(self) except -1:
        cdef size_t size = (self.room + self.ring) * sizeof(Point)
        cdef Point* marks = <Point*>PyMem_Realloc(self.marks, size)
        if marks == NULL:
            raise MemoryError()
        memset(marks + self.room, 0, self.ring * sizeof(Point))
        self.marks, self.room = marks, self.room + self.ring
        return 0

    cdef int add_with(self, int64_t given, int64_t taken, extra) except -1:
        # Built first: an allocation may run a finalizer, and so another thread.
        cdef tuple entry = (self.count + 1, extra)
        self.extras[add(self, given, taken)] = entry
        return 0

    def note(self, extra=None, int64_t held=0, int64_t ahead=0):
        """Started on its last `held` inputs, the stage would go on after `ahead` more items."""
        self.add_with(self.given + ahead, self.taken - held, extra)

    def before(self, int64_t position):
        """The last `(given, taken, extra)` from which `position` can be reached."""
        cdef Point best = Point(0, 0, 0)
        cdef Py_ssize_t slot, found = -1
        for slot in range(self.room):
            if self.marks[slot].given <= position and self.marks[slot].ordinal > best.ordinal:
                best, found = self.marks[slot], slot
        if found < 0:
            return self.first
        ordinal, extra = self.extras.get(found, (0, None))
        return best.given, best.taken, extra if ordinal == best.ordinal else None


@cython.final
cdef class CountedBits:
    """A generator's `getrandbits`, with a count of the 32-bit words that it has used."""

    cdef object getrandbits
    cdef public int64_t words

    def __cinit__(self, getrandbits, int64_t words):
        self.getrandbits, self.words = getrandbits, words

    def __call__(self, int bits):
        self.words += (bits + 31) // 32
        return self.getrandbits(bits)
