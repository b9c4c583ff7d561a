"""The one number that every call reads: has anything changed since this process was last idle?

A process shares the counter with its parents and children. Raising it makes all of them ask again
what to record, which is how recording starts in a worker that already runs.
"""

from libc.errno cimport errno
from libc.stdint cimport int64_t
from posix cimport mman

cdef uint64_t unshared = 1

counter.value = &unshared
counter.idle_at = 1


cpdef void announce() noexcept:
    platform.increment(counter.value)


def count():
    return change_count()


def idle_at(uint64_t value):
    """Skip all recording for as long as `count()` stays at `value`."""
    counter.idle_at = value


def share(int fd):
    """Move the counter to the first 8 bytes of a file, which stay mapped for good."""
    cdef uint64_t* shared = <uint64_t*>mman.mmap(
        NULL, 8, mman.PROT_READ | mman.PROT_WRITE, mman.MAP_SHARED, fd, 0
    )
    if shared == mman.MAP_FAILED:
        raise OSError(errno, "the change counter cannot be mapped")
    # Threads remember counts that they have seen, so the count must never go back.
    while platform.load(shared) <= change_count():
        platform.publish(<int64_t*>shared, change_count() + 1)
    counter.value = shared
