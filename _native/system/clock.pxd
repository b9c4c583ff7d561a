from libc.stdint cimport int64_t, uint64_t

from _native.system cimport platform


cdef struct Clock:
    uint64_t rate  # ns a tick, times 2**32; 0 selects the monotonic clock
    uint64_t anchor_ticks
    int64_t anchor_ns
    int64_t unix_offset
    int64_t steer_at
    int64_t latest  # the last time given to a span, which steering never goes behind


cdef Clock clock

cdef void start() noexcept
cdef int64_t steer() noexcept


cdef inline int64_t now() noexcept:
    if platform.likely(clock.rate != 0):
        return clock.anchor_ns + platform.scale(platform.counter() - clock.anchor_ticks, clock.rate)
    return platform.read_clock(platform.CLOCK_MONOTONIC) + clock.unix_offset
