from libc.stdint cimport int64_t, uint8_t, uint64_t

from _native.system.descriptors cimport Held
from _native.journal.layout cimport Counters, Totals


cdef enum:
    # A thread that sleeps leaves more than this between two events.
    LONG_STRETCH_NS = 40_000
    # A reading costs about 2 µs once real work has cooled the caches.
    READ_EVERY_NS = 10_000_000
    SPANS_TO_KNOW_A_SITE = 8
    SITE_BITS = 64  # for what a thread knows of a site; beyond this, sites share them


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
    # For library_threads.pxi:
    int64_t tid  # 0 where threads' clocks cannot be read
    int64_t others_at_ledger
    int64_t native_cpu  # of the threads that are not Python's
    int64_t bystanders_cpu
    int64_t without_gil  # their part of the gain since `others_cpu`
    int unsurveyed  # sleeps while library threads computed, since the last survey
    Held file  # of the run-queue clock
    uint64_t trusted  # set for each site with a stretch that went unmeasured since
    uint8_t doubt[SITE_BITS]  # usual stretches to measure before one is taken on trust again


cdef void begin(Usage* usage, int64_t now) noexcept
cdef void watch_libraries(Usage* usage, int64_t tid, uint64_t journal) noexcept
cdef Split measure(Usage* usage, int64_t now, int64_t stretch, int site_bit, Totals* stage) noexcept
cdef bint begin_survey(int64_t now) noexcept
cdef void look_at_sleeper(int64_t tid, Totals* stage) noexcept
cdef void survey(Usage* usage, int64_t now, bint idle) noexcept
cdef void after_fork() noexcept
cdef void end(Usage* usage) noexcept


cdef inline int bit_if_usual(Totals* totals, int64_t stretch) noexcept:
    """-1 unless the stretch is about as long as its site computes for, as a sleep seldom is."""
    if totals == NULL or stretch >= READ_EVERY_NS:
        return -1
    cdef Counters* sums = &totals.sums
    cdef int64_t spans = sums.items + sums.exhausted + sums.errors
    cdef bint usual = 2 * (stretch - LONG_STRETCH_NS) * spans < 3 * (sums.self_ns - sums.off_cpu_ns)
    return totals.site % SITE_BITS if usual and spans >= SPANS_TO_KNOW_A_SITE else -1


cdef inline bint trust(Usage* usage, int site_bit, int64_t now) noexcept:
    """Let a usual stretch go unmeasured, if it may. Had it slept, the next reading shows that."""
    if site_bit < 0 or usage.doubt[site_bit] or now - usage.wall >= READ_EVERY_NS:
        return False
    usage.trusted |= <uint64_t>1 << site_bit
    return True
