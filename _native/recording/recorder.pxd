# The hot path, inlined into the modules that open spans: `tick`, `push`, `pop` and `record`.

cimport cython
from cpython.object cimport PyObject
from cpython.pystate cimport PyThreadState, PyThreadState_Get
from libc.stdint cimport int64_t, uint64_t, uintptr_t

from _native.system cimport clock, platform
from _native.recording.ambient cimport Ambient
from _native.system.changes cimport change_count
from _native.journal.writer cimport (
    Author, Journal, Key, Site, advance as advance_cursor, free_slot, take_slot, write_short,
)
from _native.journal.layout cimport (
    BACKGROUND, KEY_NUMBER_MARK, KEYED, OK, Counters, Mark, Narrow, Slot, Totals, bucket,
)
from _native.recording.offcpu cimport LONG_STRETCH_NS, Split, Usage
from _native.system.platform cimport likely, unlikely


cdef enum:
    # Frame flags beyond the stored ones:
    ADOPTED = 4096  # the parent is the ambient one, not the frame below
    DEAD = 8192  # the span has ended, but other frames lie above it
    INNER = 16384  # a stage's own time in this call is its self time plus `inner_ns`


cdef struct Frame:  # an open span
    int64_t id
    int64_t parent
    int64_t start
    int64_t children_ns
    int64_t item
    Totals* totals
    Slot* slot
    PyObject* owner  # a stage's iterator, borrowed; or a user span, owned
    int outer_stage  # -1 for a user span
    int flags
    # Each is set only under its flag:
    int64_t inner_ns
    int64_t off_cpu_ns
    int64_t memory_bytes
    int64_t link
    int64_t ticket
    int64_t occupancy


cdef struct Pace:  # when a loop last took an item from an iterator
    uint64_t count  # the serial of the stage's StepCount, which is new after a pause
    int64_t tid
    int64_t item
    int64_t end
    int64_t waited
    Split off_cpu


@cython.final
@cython.no_gc
cdef class Thread:
    cdef uint64_t fast_at  # the change count while nothing needs the slow path; else 0
    cdef uint64_t context_version
    cdef Frame* frames  # frames[0] stands for "no span"
    cdef int depth
    cdef int capacity
    cdef int stage_depth  # of the innermost stage; 0 for none
    cdef int root_flags
    cdef int64_t last  # time of the last event
    cdef int64_t due  # the time after which an outermost call first runs `inspect_loop`
    cdef int64_t step
    cdef int64_t tid
    cdef bint first  # inside an iteration's first item
    cdef bint keyed
    cdef bint background
    cdef Journal journal
    cdef Author author
    cdef bytes tags
    cdef Ambient ambient

    cdef Split off_cpu  # running totals: outside any stage,
    cdef int64_t waited  # and inside outermost ones
    cdef int64_t last_call
    cdef Key last_key

    cdef uint64_t resolved_at
    cdef object carried
    cdef object listener
    cdef bint worker
    cdef bint busy
    cdef bint in_task
    cdef int64_t context_since
    cdef Usage usage
    cdef int64_t no_core_ns  # in the last long stretch outside any stage
    cdef bint stack_known
    cdef uintptr_t stack_low
    cdef uintptr_t stack_high
    cdef Totals* looked_at  # compared, never read
    cdef int64_t looked_wall
    cdef int64_t looked_cpu
    cdef int64_t gc_ns  # a running total, within stages
    cdef object tracer  # while a call has its lines timed
    cdef object targets  # during a DataLoader's fetch

    cdef int64_t long_stretch(self, int64_t now) noexcept
    cdef bint prepare(self) except -1
    cdef int resolve(self) except -1
    cdef int make_room(self, Site site) except -1
    cdef bint keep_history(self, Site site, bint first, bint marks_pass) except -1
    cdef void use(self, Journal journal) noexcept
    cdef list unwind(self, int depth, int64_t now, bint suspend)
    cdef void credit_adopter(self, int64_t duration) noexcept


cdef struct UserSpans:  # filled in by span.pyx, which this module cannot import
    void (*lift)(object span, Frame* frame, Thread thread, int64_t now, bint suspend) noexcept
    void (*add_child)(object span, int64_t duration) noexcept


cdef struct Latest:
    uint64_t id
    PyObject* thread


cdef Latest latest
cdef UserSpans user_spans

cdef PyObject* find_thread(PyThreadState* state) noexcept
cdef int install(Ambient ambient) except -1
cdef object call_hook(str name, tuple args)
cdef bytes storable(str text, Py_ssize_t limit)
cdef void add_slow(
    Totals* totals, Frame* frame, int64_t self_ns, int64_t step, int flags, Key key
) noexcept
cdef void record_any(
    Journal journal, Frame* frame, int64_t duration, int64_t step, int flags,
    Author author, bytes tags, Key key, bytes notes,
) noexcept


cdef inline PyObject* this_thread() noexcept:
    """Borrowed; NULL only when memory has run out."""
    cdef PyThreadState* state = PyThreadState_Get()
    if unlikely(platform.thread_id(state) != latest.id):
        return find_thread(state)
    if unlikely(platform.context_version(state) != (<Thread>latest.thread).context_version):
        (<Thread>latest.thread).fast_at = 0
    return latest.thread


cdef inline bint ready(Thread thread, Site site) noexcept:
    """Can a span of `site` begin with no further preparation?"""
    return (
        likely(thread.fast_at == change_count())
        and likely(site.bound_to == thread.journal.serial)
        and likely(thread.depth < thread.capacity)
        and likely(thread.journal.free_count > 0)
    )


cdef inline int64_t tick(Thread thread) noexcept:
    cdef int64_t now = clock.now()
    if unlikely(<uint64_t>(now - thread.last) > LONG_STRETCH_NS):
        now = thread.long_stretch(now)
    thread.last = clock.clock.latest = now
    return now


cdef inline int64_t next_id(Journal journal) noexcept:
    journal.header.last_id += 1
    return journal.header.last_id


cdef inline void show_open(Journal journal, Frame* frame, int64_t tid) noexcept:
    cdef Slot* slot = take_slot(journal)
    slot.parent, slot.start, slot.item = frame.parent, frame.start, frame.item
    slot.tid, slot.site = tid, frame.totals.site
    platform.publish(&slot.id, frame.id)
    frame.slot = slot


cdef inline void adopt(Thread thread, Frame* frame, Frame* below) noexcept:
    """The parent is the frame below or the ambient span, whichever came later."""
    if unlikely(thread.ambient.parent_id != 0) and thread.ambient.since >= below.start:
        frame.parent = thread.ambient.parent_id
        frame.flags |= ADOPTED


cdef inline Frame* push(
    Thread thread, Totals* totals, int64_t id, int64_t now, int64_t item, PyObject* owner
) noexcept:
    thread.depth += 1
    cdef Frame* frame = &thread.frames[thread.depth]
    frame.id, frame.parent, frame.start = id, frame[-1].id, now
    frame.children_ns, frame.item, frame.flags = 0, item, 0
    frame.totals, frame.owner = totals, owner
    return frame


cdef inline void pop(Thread thread, Frame* frame, int64_t duration) noexcept:
    thread.depth -= 1
    if unlikely(frame.flags & ADOPTED):
        thread.credit_adopter(duration)
    else:
        frame[-1].children_ns += duration


cdef inline void set_apart(Frame* frame, int64_t ns) noexcept:
    """Leave `ns` out of the call's own time in the histogram and among the slowest."""
    frame.inner_ns = (frame.inner_ns if frame.flags & INNER else 0) - ns
    frame.flags |= INNER


cdef inline void begin_step(Thread thread, Frame* frame, Site site, Pace* pace) noexcept:
    """An outermost stage is called: the time since its last item was the loop's own."""
    cdef Counters* sums = &frame.totals.sums
    thread.first = frame.item == 0
    thread.root_flags = BACKGROUND if thread.background else 0
    thread.step = frame.id if thread.background else site.steps.value
    if pace.count == site.steps.serial and pace.item == frame.item - 1 and pace.tid == thread.tid:
        sums.loop_ns += frame.start - pace.end
        sums.loop_wait_ns += thread.waited - pace.waited
        if unlikely(frame.start - pace.end > LONG_STRETCH_NS):
            sums.loop_blocked_ns += thread.off_cpu.blocked_ns - pace.off_cpu.blocked_ns
            sums.loop_gil_ns += thread.off_cpu.gil_ns - pace.off_cpu.gil_ns
            sums.loop_no_core_ns += thread.off_cpu.no_core_ns - pace.off_cpu.no_core_ns
    adopt(thread, frame, frame - 1)


cdef inline void count_step(Counters* sums, int64_t duration, bint first, bint delivered) noexcept:
    if unlikely(first):
        sums.first_steps += delivered
        sums.first_wait_ns += duration
    elif likely(delivered):
        sums.steps += 1
        sums.wait_ns += duration
    else:
        sums.last_wait_ns += duration


cdef inline void end_step(
    Thread thread, Frame* frame, Site site, Pace* pace, int64_t now, bint delivered
) noexcept:
    frame.totals.ended = now
    if not thread.root_flags:
        count_step(&frame.totals.sums, now - frame.start, thread.first, delivered)
        site.steps.value += delivered
        if likely(delivered and not thread.first):
            thread.waited += now - frame.start
        pace.count, pace.tid = site.steps.serial if delivered else 0, thread.tid
        pace.item, pace.end, pace.waited = frame.item, now, thread.waited
        pace.off_cpu = thread.off_cpu
    if unlikely(thread.root_flags or not delivered):
        thread.step = -1
    thread.first, thread.root_flags = False, 0


cdef inline void tally(
    Totals* totals, Frame* frame, int64_t self_ns, int64_t step, int flags, Key key
) noexcept:
    totals.histogram[bucket(self_ns)] += 1
    if unlikely(self_ns > totals.slow_floor):
        add_slow(totals, frame, self_ns, step, flags, key)


cdef inline void count(
    Journal journal, Frame* frame, int64_t duration, int64_t step, int flags, Key key
) noexcept:
    cdef Totals* totals = frame.totals
    cdef int64_t self_ns = duration - frame.children_ns
    free_slot(journal, frame.slot)
    totals.sums.items += 1
    totals.sums.total_ns += duration
    totals.sums.self_ns += self_ns
    tally(totals, frame, self_ns, step, flags, key)


cdef inline void record(
    Thread thread, Journal journal, Frame* frame, int64_t duration, bytes tags
) noexcept:
    """Finish an ordinary span: one that succeeded and has no key or notes."""
    cdef Totals* totals = frame.totals
    cdef int64_t self_ns = duration - frame.children_ns
    cdef int flags = thread.root_flags | OK
    if unlikely(frame.flags != 0) or (journal.tracing and not (
        likely(journal.author is thread.author) and likely(journal.tags is tags)
        and likely(journal.cursor + sizeof(Narrow) <= journal.limit)
        and likely(write_short(
            journal, totals.site, frame.id, frame.parent, frame.start, duration, self_ns,
            frame.item, thread.step, flags,
        ))
    )):
        record_any(journal, frame, duration, thread.step, flags, thread.author, tags, None, None)
        return
    count(journal, frame, duration, thread.step, flags, None)


cdef inline bint record_numbered(
    Thread thread, Journal journal, Frame* frame, int64_t duration, bytes tags, Key key
) noexcept:
    """The same, where only its number tells the key from the last. False leaves it to do."""
    cdef int flags = thread.root_flags | OK | KEYED
    if unlikely(frame.flags != 0):
        return False
    if journal.tracing:
        if unlikely(
            journal.author is not thread.author or journal.tags is not tags
            or journal.key_text is not key.text
            or journal.cursor + sizeof(Mark) + sizeof(Narrow) > journal.limit
        ):
            return False
        if key.number != journal.key_number:
            (<Mark*>journal.cursor)[0] = Mark(KEY_NUMBER_MARK, 0, 0, 0, key.number)
            advance_cursor(journal, sizeof(Mark), 0)
            journal.key_number = key.number
        if unlikely(not write_short(
            journal, frame.totals.site, frame.id, frame.parent, frame.start, duration,
            duration - frame.children_ns, frame.item, thread.step, flags,
        )):
            return False
    count(journal, frame, duration, thread.step, flags, key)
    return True
