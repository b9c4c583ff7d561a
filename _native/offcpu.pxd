from libc.stdint cimport int64_t

from _native.layout cimport Counters


cdef enum:
    # A thread that sleeps leaves more than this between two events.
    LONG_STRETCH_NS = 40_000
    # A reading costs about 2 µs once real work has cooled the caches.
    READ_EVERY_NS = 10_000_000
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
    int wary  # long stretches to measure before any is taken on trust again


cdef void begin(Usage* usage, int64_t now) noexcept
cdef Split measure(Usage* usage, int64_t now, int64_t stretch, bint usual) noexcept
cdef void end(Usage* usage) noexcept


cdef inline bint is_usual(Counters* sums, int64_t stretch) noexcept:
    """Is it about as long as its site computes for? Losing the CPU would have made it longer."""
    cdef int64_t spans = sums.items + sums.exhausted + sums.errors
    return (
        spans >= SPANS_TO_KNOW_A_SITE
        and stretch < READ_EVERY_NS
        and 2 * (stretch - LONG_STRETCH_NS) * spans < 3 * (sums.self_ns - sums.off_cpu_ns)
    )


cdef inline bint is_trusting(Usage* usage, int64_t now) noexcept:
    """May a usual stretch go unmeasured? If it did sleep, the next reading shows that."""
    return usage.wary == 0 and now - usage.wall < READ_EVERY_NS
