"""Keeps our locks out of deadlocks. It is native, so that no signal can cut a block's end short.

A finalizer or a signal handler may run on the thread that holds a lock, and wait there for
another thread, as a DataLoader's does. That thread then has to get by without recording.
"""

cimport cython


cdef extern from "Python.h":
    bint PyGC_Disable()
    bint PyGC_Enable()


class HeldUp(Exception):
    pass


@cython.final
cdef class BoundedWait:
    """Holds `lock` for a block, or raises `HeldUp`: after `seconds`, and then at once."""

    cdef object lock
    cdef public double seconds
    cdef bint gave_up

    def __init__(self, lock, double seconds=5):
        self.lock, self.seconds = lock, seconds

    def __enter__(self):
        self.gave_up = not self.lock.acquire(True, 0 if self.gave_up else self.seconds)
        if self.gave_up:
            raise HeldUp("another thread is held up inside pipespan, as by a finalizer")

    def __exit__(self, kind, error, traceback):
        self.lock.release()


@cython.final
cdef class CollectionPause:
    """Puts the collector's finalizers off. Blocks nest, on one thread at a time."""

    cdef int depth
    cdef bint was_enabled

    def __enter__(self):
        if self.depth == 0:
            self.was_enabled = PyGC_Disable()
        self.depth += 1

    def __exit__(self, kind, error, traceback):
        self.depth -= 1
        if self.depth == 0:
            self.end()

    cpdef void end(self) noexcept:
        """Also for a forked child, in which the block will never end."""
        if self.was_enabled:
            self.was_enabled = False
            PyGC_Enable()
