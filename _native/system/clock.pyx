"""Unix nanoseconds from the CPU counter, steered to follow the monotonic clock.

One multiplication converts a reading as it is taken. Every stored time is therefore a whole
number of nanoseconds: self times add up exactly, and a crashed run needs no calibration.
"""

import os

cdef enum:
    CALIBRATION_NS = 200_000
    LONGEST_INTERVAL_NS = 100_000_000

cdef uint64_t sample_ticks
cdef int64_t sample_ns
cdef int64_t interval = CALIBRATION_NS


cdef int64_t paired(uint64_t* ticks) noexcept:
    """Read both clocks at one moment: the tightest of a few tries, as any may be preempted."""
    cdef uint64_t before, after, best = <uint64_t>-1
    cdef int64_t reading, ns = 0
    for _ in range(3):
        before = platform.counter()
        reading = platform.read_clock(platform.CLOCK_MONOTONIC)
        after = platform.counter()
        if after - before <= best:
            best, ns = after - before, reading
            ticks[0] = before + best // 2
    return ns + clock.unix_offset


cdef bint use_counter = (
    platform.counter_is_invariant() and os.environ.get("PIPESPAN_CLOCK") != "monotonic"
)
clock.unix_offset = (
    platform.read_clock(platform.CLOCK_REALTIME) - platform.read_clock(platform.CLOCK_MONOTONIC)
)
clock.steer_at = 2**63 - 1
sample_ns = paired(&sample_ticks)


cdef void start() noexcept:
    """Switch to the counter. The time since import is the first calibration."""
    if use_counter and clock.rate == 0:
        while now() - sample_ns < CALIBRATION_NS:
            pass
        steer()


cdef int64_t steer() noexcept:
    global sample_ticks, sample_ns, interval
    cdef uint64_t ticks = 0
    cdef int64_t ns
    cdef double rate
    if not use_counter:
        return max(now(), clock.latest)
    ns = paired(&ticks)
    if ns - sample_ns >= interval:
        rate = (ns - sample_ns) * 4294967296.0 / <double>max(ticks - sample_ticks, <uint64_t>1)
        # A suspended or migrated machine makes the counter jump: keep the rate then.
        if clock.rate == 0 or 0.5 < rate / clock.rate < 2:
            clock.rate = <uint64_t>rate
        sample_ticks, sample_ns = ticks, ns
        interval = min(interval * 2, <int64_t>LONGEST_INTERVAL_NS)
    clock.anchor_ticks = ticks
    clock.anchor_ns = max(ns, clock.latest)
    clock.steer_at = clock.anchor_ns + interval
    return clock.anchor_ns


def now_ns():
    """The time on the spans' clock."""
    cdef int64_t time = now()
    return steer() if time >= clock.steer_at else time


def source():
    """``"counter"`` or ``"monotonic"``."""
    return "counter" if use_counter else "monotonic"
