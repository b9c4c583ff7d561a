from libc.stdint cimport int64_t

from _native.layout cimport Counters


cdef enum:
    # A reading costs about 2 µs once real work has cooled the caches.
    READ_EVERY_NS = 5_000_000
    SPANS_TO_KNOW_A_SITE = 8


cdef struct Split:
    int64_t blocked_ns
    int64_t gil_ns
    int64_t no_core_ns


cdef struct Usage:  # one thread's clocks when they were last read
    int64_t wall
    int64_t cpu
    int64_t others_cpu
    int64_t sleeps
    int64_t run_queue
    int fd
    int wary  # stretches to measure, since one lost the CPU, before any is taken on trust


cdef void begin(Usage* usage, int64_t now) noexcept
cdef Split measure(Usage* usage, int64_t now, int64_t stretch) noexcept
cdef void end(Usage* usage) noexcept


cdef inline bint on_trust(Usage* usage, Counters* sums, int64_t now, int64_t stretch) noexcept:
    """May a long stretch go unmeasured? If its site computes, and it took the usual time.

    Losing the CPU would have made it longer. If it was lost all the same, a reading soon shows it.
    """
    cdef int64_t spans = sums.items + sums.exhausted + sums.errors
    return (
        usage.wary == 0
        and now - usage.wall < READ_EVERY_NS
        and spans >= SPANS_TO_KNOW_A_SITE
        and 8 * sums.off_cpu_ns < sums.measured_ns
        and 2 * stretch * spans < 3 * sums.self_ns
    )
