# Which calls have their lines timed, and what is kept of them. Part of stage.pyx.

from cpython.version cimport PY_VERSION_HEX
from libc.stdint cimport uint64_t

from _native.system cimport clock, platform
from _native.journal cimport tally_rows
from _native.journal.layout cimport Counters
from _native.recording.recorder cimport set_apart
from _native.lines.tracer cimport ROWS, Row, Tracer, may_trace

import threading

# Tracing may cost this share of a stage's own time, and at first more, for short runs' sake.
cdef double SHARE = 0.003, FIRST_SHARE = 0.03
cdef int64_t FIRST_NS = 3_000_000, LEAST_CREDIT_NS = 20_000
cdef int64_t NEVER = 2**62
cdef uint64_t jitter = 1


cdef int64_t earning_ns(Counters* sums, Site site) noexcept:
    """Calls that overlap count once, as each thread's tracing holds the one GIL."""
    cdef int64_t elapsed = NEVER if site is None else max(0, clock.now() - site.bound_at)
    return min(sums.self_ns + sums.inner_ns - sums.first_ns, elapsed)


cdef int64_t credit_of(Counters* sums, Site site) noexcept:
    cdef int64_t own = earning_ns(sums, site)
    return <int64_t>(SHARE * own + min(FIRST_SHARE * own, FIRST_NS)) - sums.tracing_ns


cdef void wait_for_credit(Site site) noexcept:
    """Let the calls pass that earn it. Their number varies, as a stage may have a rhythm."""
    global jitter
    cdef Counters* sums = &site.totals.sums
    cdef double own = earning_ns(sums, site) + 1.0
    cdef double calls = sums.items - sums.first_items + 1.0
    cdef double share = SHARE + (FIRST_SHARE if FIRST_SHARE * own < FIRST_NS else 0)
    cdef double lacking_ns = LEAST_CREDIT_NS + site.credit_needed - credit_of(sums, site)
    cdef double needed = lacking_ns / (share * own / calls)
    jitter = jitter * <uint64_t>6364136223846793005 + <uint64_t>1442695040888963407
    # A thousand samples say about as much as any number more.
    needed = max(min(needed, calls), 4 + sums.traced_calls / 32.0)
    site.countdown = <int64_t>(needed * (0.5 + (jitter >> 40) / 16777216.0))


cdef Tracer tracer_for(Thread thread, Stage stage):
    """A new tracer, if this call is to be a sample."""
    cdef Site site = stage.site
    site.countdown -= 1
    if site.countdown >= 0 or thread.tracer is not None:
        return None
    if stage.code_file is None or not thread.journal.samples_lines:
        site.countdown = NEVER
    elif thread.first or credit_of(&site.totals.sums, site) < LEAST_CREDIT_NS + site.credit_needed:
        wait_for_credit(site)
    else:
        site.countdown = 1000  # other threads wait until this sample is paid for
        if may_trace():
            return Tracer()
    return None


cdef PyObject* produce_traced(StageIterator iterator, Thread thread, Tracer new) noexcept:
    """The call, under a `new` tracer or under that of a stage further out."""
    cdef Tracer tracer = <Tracer>thread.tracer if new is None else new
    cdef int depth = thread.depth
    cdef int64_t id = thread.frames[depth].id, slowed_ns, credit_ns
    cdef PyObject* result
    if tracer.untraced is not None or new is None and not tracer.is_thorough:
        return produce_untraced(iterator, tracer)
    if new is None:
        tracer.enter(iterator.stage.code_file)
    else:
        credit_ns = credit_of(&thread.frames[depth].totals.sums, iterator.stage.site)
        tracer.is_thorough = not iterator.stage.site.credit_needed
        tracer.start(thread, iterator.stage.code_file, credit_ns)
    result = iterator.produce(iterator.target)
    error = take_error()
    slowed_ns = tracer.leave()
    if new is not None:
        tracer.stop()
        tracer.spoilt |= result == NULL or result == shared.end  # it was unlike the other calls
    if thread.depth >= depth and thread.frames[depth].id == id:
        # Generously, as a call must not become a straggler by being traced.
        set_apart_down_to_usual(&thread.frames[depth], 4 * (slowed_ns + tracer.switching_ns))
    return result if error is None else put_back(error)


cdef PyObject* produce_untraced(StageIterator iterator, Tracer tracer) noexcept:
    """An inner stage's call that is no sample. Its time is no line's."""
    cdef int64_t pending_ns = tracer.now() - tracer.since
    cdef bint pauses = tracer.pause(iterator)
    cdef PyObject* result = iterator.produce(iterator.target)
    if pauses:
        error = take_error()
        tracer.go_on()
        if error is not None:
            put_back(error)
    tracer.since = tracer.now() - pending_ns
    return result


cdef void set_apart_down_to_usual(Frame* frame, int64_t ns) noexcept:
    cdef Counters* sums = &frame.totals.sums
    cdef int64_t usual = (sums.self_ns + sums.inner_ns) // max(1, sums.items)
    cdef int64_t excess = clock.now() - frame.start - frame.children_ns - usual
    if excess > 0:
        set_apart(frame, min(ns, excess))


cdef int keep_sample(Tracer tracer, Stage stage) except -1:
    # By the CPU's clock, as this thread may lose its core while it reads a source file.
    cdef int64_t began = platform.read_clock(platform.CLOCK_THREAD_CPUTIME_ID), cost, traced_ns = 0
    if tracer.levels[0].totals == NULL:  # the profile closed while the tracer was starting
        return 0
    cdef Counters* sums = &tracer.levels[0].totals.sums
    cdef Row* row
    for index in range(0 if tracer.spoilt else <int>ROWS):
        row = &tracer.rows[index]
        if row.totals != NULL:
            keep_row(tracer.journal, row)
            traced_ns += row.ns
    if not tracer.spoilt:
        keep_functions(tracer, traced_ns)
    cost = platform.read_clock(platform.CLOCK_THREAD_CPUTIME_ID) - began
    cost += tracer.slowed_ns + tracer.switching_ns
    sums.overhead_ns += cost
    # From 3.12 a trace function slows every thread down, the loop's too.
    if PY_VERSION_HEX >= 0x030C0000 and threading.get_ident() != threading._main_thread.ident:
        cost += traced_ns // 4
    sums.tracing_ns += cost
    if tracer.saw_compiler:
        stage.code_file = None
    if stage.site is not None and stage.site.totals == tracer.levels[0].totals:
        if tracer.spoilt:
            stage.site.credit_needed = 2 * cost
        wait_for_credit(stage.site)
    return 0


cdef str place_of(Row* row):
    member = "" if row.member == NULL else call_hook("transform_name", (<object>row.member,))
    return f"{row.line}:{member}:{<object>row.file}"


cdef int keep_functions(Tracer tracer, int64_t traced_ns) except -1:
    """Those that took much of a line that matters, as a journal has little room for tallies."""
    cdef Row* row
    for (index, module, code), (ns, depth) in tracer.functions.items():
        row = &tracer.rows[<int>index]
        if 4 * ns > row.ns - row.slowed_ns and 50 * ns > traced_ns:
            function = getattr(code, "co_qualname", code.co_name)
            name = f"under:{depth}:{module}:{function}:{place_of(row)}"
            tally_rows.store(tracer.journal, row.totals.site, name, [ns], True)
    return 0


cdef int keep_row(Journal journal, Row* row) except -1:
    cdef Counters* sums = &row.totals.sums
    cdef int64_t* values
    sums.traced_calls += row.calls
    sums.traced_ns += row.ns
    sums.slowed_ns += row.slowed_ns
    if row.file == NULL:
        return 0
    name = f"line:{place_of(row)}"
    values = tally_rows.find(journal, row.totals.site, name)
    if values == NULL and journal.room_for_tallies > 0:
        text = call_hook("source_line", (<object>row.file, row.line))
        values = tally_rows.find(journal, row.totals.site, name)  # another thread may be first
        if values == NULL:
            values = tally_rows.create(journal, row.totals.site, name, text, 2)
    if values != NULL:
        values[0] += row.ns
        values[1] += row.slowed_ns
    return 0


cdef PyObject* after_sample(Tracer tracer, Stage stage, PyObject* result) noexcept:
    error = take_error()
    try:
        try:
            keep_sample(tracer, stage)
        except Exception as failure:
            report(failure)
    except BaseException as interrupt:
        Py_XDECREF(result)
        return put_back(interrupt)
    return result if error is None else put_back(error)
