# The CPU time of threads that run no Python code, such as a decoder's. Part of offcpu.pyx.
#
# It is the process's time less that of Python's threads, so it includes threads that have ended.
# Threads that are at work between a loop's calls, as JAX's and OpenMP's are after a step, are
# set apart as bystanders: a stage that sleeps meanwhile is not waiting for them. Nor is a stage
# that another thread finds asleep in I/O.
# No Python code may run here, and no container may be allocated.

from libc.string cimport memset

import threading


cdef extern from "Python.h":
    object PyObject_GenericGetAttr(object target, object name)

cdef enum:
    MOST_THREADS = 512
    # The clocks are read once other threads have run this long, and longer for each clock.
    LEAST_GAIN_NS = 100_000
    GAIN_FOR_A_CLOCK_NS = 20_000
    PAUSE_FOR_A_SURVEY = 500  # times what the last one took
    FREE_SURVEYS = 5
    MOST_VOTES = 3

cdef struct Watched:
    int64_t tid
    int64_t cpu
    int votes  # above 0 for a bystander
    bint is_pythons

cdef struct Ledger:
    Watched threads[MOST_THREADS]
    int count
    int clocks
    int64_t pythons_ns
    int64_t bystanders_ns
    uint64_t journal  # the serial of the latest
    int64_t surveys
    int64_t next_survey
    int64_t survey_began  # on the CPU clock of its thread
    int waits[SITE_BITS]  # below 0 for a stage that was mostly found in I/O or a sleep
    int unrest  # above 0 if recent surveys found library threads at work
    double crowding  # how long the library threads waited for a core, for each unit of running

cdef double MOST_CROWDED = 4, FILLED = 0.75
cdef Ledger ledger
cdef dict pythons_threads = threading._active


cdef void after_fork() noexcept:
    memset(&ledger, 0, sizeof(ledger))


cdef Watched* watched(int64_t tid) noexcept:
    """NULL if there is no room."""
    for index in range(ledger.count):
        if ledger.threads[index].tid == tid:
            return &ledger.threads[index]
    if ledger.count == MOST_THREADS:
        return NULL
    ledger.threads[ledger.count] = Watched(tid, 0, 0, False)
    ledger.count += 1
    return &ledger.threads[ledger.count - 1]


cdef bint is_pythons(int64_t tid) noexcept:
    """Note that it is. False if there is no room."""
    cdef Watched* thread = watched(tid)
    if thread != NULL:
        thread.is_pythons = True
    return thread != NULL


cdef bint update_ledger(int64_t own_tid) noexcept:
    """False if Python's threads cannot be told from the others."""
    cdef Watched* each
    cdef int64_t cpu
    cdef bint complete = own_tid > 0 and is_pythons(own_tid)
    try:
        for thread in pythons_threads.values():
            tid = PyObject_GenericGetAttr(thread, "_native_id")
            if type(tid) is int:
                complete &= is_pythons(tid)
    except AttributeError:
        complete = False
    ledger.clocks = 0
    for index in range(ledger.count - 1, -1, -1):
        each = &ledger.threads[index]
        if not each.is_pythons and each.votes <= 0:
            continue
        ledger.clocks += 1
        cpu = platform.cpu_of_thread(each.tid)
        if cpu < each.cpu:  # it has ended
            ledger.count -= 1
            each[0] = ledger.threads[ledger.count]
            continue
        if each.is_pythons:
            ledger.pythons_ns += cpu - each.cpu
        else:
            ledger.bystanders_ns += cpu - each.cpu
        each.cpu = cpu
    return complete


cdef int64_t library_gain(Usage* usage, int64_t others_cpu) noexcept:
    """What library threads, apart from bystanders, have computed since this thread last asked."""
    if others_cpu - usage.others_at_ledger < LEAST_GAIN_NS + GAIN_FOR_A_CLOCK_NS * ledger.clocks:
        return 0
    cdef int64_t native = usage.native_cpu, bystanders = usage.bystanders_cpu
    usage.others_at_ledger = others_cpu
    if not read_ledger(usage):
        return 0
    usage.without_gil += max(0, usage.native_cpu - native)
    cdef int64_t gain = usage.native_cpu - native - (usage.bystanders_cpu - bystanders)
    return gain if gain >= LEAST_GAIN_NS // 2 else 0  # the clocks are not read at one moment


cdef void put_down_to_libraries(Split* split, int64_t library, double crowding) noexcept:
    """Take the wait for threads that computed for `library` out of the time blocked."""
    cdef int64_t queued = <int64_t>(library * min(max(crowding, ledger.crowding), MOST_CROWDED))
    # Bystanders wake others, which no survey may have caught. Those seldom fill a whole sleep.
    if ledger.unrest and library + queued < FILLED * split.blocked_ns:
        return
    split.blocked_ns -= min(split.blocked_ns, library)
    queued = min(split.blocked_ns, queued)
    split.blocked_ns -= queued
    split.no_core_ns += queued


cdef bint read_ledger(Usage* usage) noexcept:
    cdef bint complete = update_ledger(usage.tid)
    usage.native_cpu = platform.read_clock(platform.CLOCK_PROCESS_CPUTIME_ID) - ledger.pythons_ns
    usage.bystanders_cpu = ledger.bystanders_ns
    return complete


cdef bint begin_survey(int64_t now) noexcept:
    """False if the last is not yet paid for."""
    if now >= ledger.next_survey:
        ledger.survey_began = platform.read_clock(platform.CLOCK_THREAD_CPUTIME_ID)
    return now >= ledger.next_survey


cdef void look_at_sleeper(int64_t tid, Totals* stage) noexcept:
    """Another thread, which is inside `stage`."""
    cdef int* votes = &ledger.waits[stage.site % SITE_BITS]
    cdef int most = MOST_VOTES, vote = platform.waits_for_a_thread(tid)
    # I/O counts double, as a thread that has come back from it waits for the GIL.
    votes[0] = max(-most, min(votes[0] + (2 * vote if vote < 0 else vote), most))


cdef void survey(Usage* usage, int64_t now, bint idle) noexcept:
    """If the pipeline is `idle`, with no stage at work on any thread, what runs is a bystander."""
    cdef int64_t tids[MOST_THREADS]
    cdef int64_t cost, ran = 0, queued = 0, all_ran = 0, all_queued = 0
    cdef Watched* each
    cdef bint running, any_running = False
    for index in range(ledger.count - 1, -1, -1):
        if platform.cpu_of_thread(ledger.threads[index].tid) < 0:
            ledger.count -= 1
            ledger.threads[index] = ledger.threads[ledger.count]
    for index in range(platform.list_threads(tids, MOST_THREADS)):
        each = watched(tids[index])
        if each == NULL or each.is_pythons:
            continue
        running = platform.thread_state(each.tid, &ran, &queued)
        any_running |= running
        if each.votes <= 0:
            each.cpu = max(0, platform.cpu_of_thread(each.tid))
        if idle or not running:
            each.votes = max(-1, min(each.votes + (1 if running else -1), <int>MOST_VOTES))
        if each.votes <= 0:
            all_ran, all_queued = all_ran + ran, all_queued + queued
    ledger.crowding = all_queued / (all_ran + 1e6)
    ledger.unrest = MOST_VOTES if idle and any_running else max(0, ledger.unrest - 1)
    ledger.surveys += 1
    usage.unsurveyed = 0
    if ledger.surveys >= FREE_SURVEYS:
        cost = platform.read_clock(platform.CLOCK_THREAD_CPUTIME_ID) - ledger.survey_began
        ledger.next_survey = now + PAUSE_FOR_A_SURVEY * cost
