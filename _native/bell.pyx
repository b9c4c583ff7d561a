"""The one flag that every call reads: has anything changed since this process was last idle?

The bell is a counter that a process shares with its parents and children. Ringing it makes all
of them ask again what to record, which is how recording starts in a worker that already runs.
"""

from libc.stdint cimport int64_t

cdef uint64_t own_rings = 1
cdef list shared_memory = []

bell.rings = &own_rings
bell.idle_at = 1


cpdef void ring() noexcept:
    platform.increment(bell.rings)


def count():
    return rings()


def rest(uint64_t at):
    """Skip all recording for as long as `count()` stays at `at`."""
    bell.idle_at = at


def share(unsigned char[::1] memory not None):
    """Move the bell to the first 8 bytes of `memory`, which is kept for good."""
    cdef uint64_t* shared = <uint64_t*>&memory[0]
    if len(memory) < 8:
        raise ValueError("the bell needs 8 bytes")
    shared_memory.append(memory)
    # Threads remember counts that they have seen, so the count must never go back.
    while platform.load(shared) <= rings():
        platform.publish(<int64_t*>shared, rings() + 1)
    bell.rings = shared
