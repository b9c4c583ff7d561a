"""Why a thread was off the CPU during a long stretch: blocked, short of the GIL or of a core."""

from _native.system cimport platform
from _native.system.descriptors cimport checked, hold, release

include "library_threads.pxi"

cdef enum:
    WORTH_A_CLOCK_NS = 200_000  # a shorter stretch that did not sleep leaves the process's unread
    NOISE_NS = 15_000
    STRETCHES_IN_DOUBT = 8
    # Descriptors belong to the user's program; further threads do without the run-queue clock.
    MAX_DESCRIPTORS = 64

# For each unit of running. Any more, and a little computing elsewhere would explain all I/O.
cdef double MOST_QUEUED = 1.5
cdef int descriptors = 0
cdef int64_t switch_interval = 5_000_000


def set_switch_interval(double seconds):
    global switch_interval
    switch_interval = <int64_t>(seconds * 1e9)


cdef void begin(Usage* usage, int64_t now) noexcept:
    global descriptors
    if usage.file.fd < 0 and descriptors < MAX_DESCRIPTORS:
        usage.file = hold(platform.open_run_queue())
        descriptors += usage.file.fd >= 0
    usage.wall = now
    usage.cpu = platform.read_clock(platform.CLOCK_THREAD_CPUTIME_ID)
    usage.others_cpu = platform.read_clock(platform.CLOCK_PROCESS_CPUTIME_ID) - usage.cpu
    usage.sleeps = platform.sleeps()
    usage.run_queue = run_queue_of(usage)


cdef void watch_libraries(Usage* usage, int64_t tid, uint64_t journal) noexcept:
    """After `begin`. A later `journal` has other stages under the same numbers."""
    if journal > ledger.journal:
        ledger.journal, ledger.surveys, ledger.next_survey = journal, 0, 0
        memset(ledger.waits, 0, sizeof(ledger.waits))
    usage.tid = tid if platform.cpu_of_thread(tid) >= 0 else 0
    usage.others_at_ledger, usage.without_gil, usage.unsurveyed = usage.others_cpu, 0, 0
    read_ledger(usage)


cdef int64_t run_queue_of(Usage* usage) noexcept:
    global descriptors
    if usage.file.fd >= 0 and checked(&usage.file) < 0:
        usage.file = hold(platform.open_run_queue())
        descriptors -= usage.file.fd < 0
    return platform.run_queue(usage.file.fd)


cdef Split measure(
    Usage* usage, int64_t now, int64_t stretch, int site_bit, Totals* stage
) noexcept:
    """Split the time lost since the last reading. `site_bit` is -1 for an unusual stretch.

    A thread that loses the CPU makes an unusual stretch, and each of those is measured, so the
    loss is charged to this one. In case it was a trusted one's after all, those come into doubt.
    For a `stage` that is at work, waiting for a library's threads is computing.
    """
    cdef Split split = Split(0, 0, 0)
    cdef int64_t cpu = platform.read_clock(platform.CLOCK_THREAD_CPUTIME_ID)
    cdef int64_t ran = cpu - usage.cpu, lost = now - usage.wall - ran, off = min(lost, stretch)
    # Interrupts add up over the stretches that were not measured.
    cdef int64_t noise = NOISE_NS + min(now - usage.wall - stretch, <int64_t>READ_EVERY_NS) // 128
    cdef uint64_t trusted = usage.trusted
    usage.wall, usage.cpu, usage.trusted = now, cpu, 0
    if site_bit >= 0 and usage.doubt[site_bit]:
        usage.doubt[site_bit] -= 1
    cdef int64_t others_cpu = 0, library = 0
    if stretch >= WORTH_A_CLOCK_NS:
        others_cpu = platform.read_clock(platform.CLOCK_PROCESS_CPUTIME_ID) - cpu
        library = library_gain(usage, others_cpu)
    if library and site_bit >= 0:  # on trust, its threads' work would go to a later sleep
        usage.doubt[site_bit] = STRETCHES_IN_DOUBT
    if lost < noise:
        return split

    cdef int64_t sleeps = platform.sleeps()
    cdef int64_t slept = sleeps - usage.sleeps if sleeps >= 0 else 1
    if slept == 0:  # preempted, and two more system calls would only confirm it
        split.no_core_ns = off
        usage.run_queue += lost
        return split

    cdef int64_t run_queue = run_queue_of(usage)
    if stretch < WORTH_A_CLOCK_NS:
        others_cpu = platform.read_clock(platform.CLOCK_PROCESS_CPUTIME_ID) - cpu
        library = library_gain(usage, others_cpu)
    cdef int64_t queued = max(0, run_queue - usage.run_queue) if run_queue >= 0 else 0
    split.no_core_ns = min(off, queued)
    off -= split.no_core_ns
    # The GIL's holder keeps it while it waits for a core, as long as this thread has had to.
    # For a thread that hardly ran, that wait is only the delay of waking up.
    cdef int64_t held = others_cpu - usage.others_cpu - usage.without_gil
    cdef double crowding = 0
    if ran > max(switch_interval, <int64_t>NOISE_NS):
        crowding = <double>queued / ran
    held += <int64_t>(held * min(crowding, MOST_QUEUED))
    # A thread that waits for the GIL wakes once a switch interval while another one computes.
    # One that waits for I/O sleeps once.
    split.gil_ns = max(0, min(off, held, (slept - 1) * switch_interval))
    split.blocked_ns = off - split.gil_ns
    if library and stage != NULL and ledger.waits[stage.site % SITE_BITS] >= 0:
        put_down_to_libraries(&split, library, crowding)
    usage.unsurveyed += usage.without_gil > LEAST_GAIN_NS
    usage.without_gil = 0
    usage.sleeps, usage.run_queue, usage.others_cpu = sleeps, run_queue, others_cpu
    if lost - queued >= noise:
        suspect(usage, trusted, site_bit)
    return split


cdef void suspect(Usage* usage, uint64_t trusted, int site_bit) noexcept:
    """One look at each site that was trusted finds the sleeper, which then stays in doubt."""
    cdef int each
    while trusted:
        each = platform.top_bit(trusted)
        trusted ^= <uint64_t>1 << each
        usage.doubt[each] = max(usage.doubt[each], 1)
    if site_bit >= 0:
        usage.doubt[site_bit] = STRETCHES_IN_DOUBT


cdef void end(Usage* usage) noexcept:
    global descriptors
    descriptors -= usage.file.fd >= 0
    release(&usage.file)
