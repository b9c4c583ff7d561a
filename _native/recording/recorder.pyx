"""Each thread's stack of open spans, and everything that the hot path in recorder.pxd leaves out.

Python code runs only in `Thread.prepare`, before a span begins. A signal handler or another
thread can therefore never find a stack or a journal half updated.
"""

cimport cython
from cpython.exc cimport PyErr_Clear
from cpython.ref cimport Py_DECREF
from libc.stdlib cimport calloc, free, realloc
from libc.string cimport memcpy, memset
from posix.unistd cimport getpid

from _native.recording cimport ambient as ambience, offcpu
from _native.system.changes cimport announce
from _native.journal.writer cimport MAX_SLOTS, encoded
from _native.journal.layout cimport (
    CANCELLED, ERROR, EXHAUSTED, LINKED, MEASURED, MEMORY, OUTCOME_BITS, QUEUED, SLOWEST,
    SLOWEST_KEY_BYTES, STORED_FLAGS, TICKETED, Slow, Wide,
)

import sys
import threading


cdef extern from "Python.h":
    PyObject* PyThreadState_GetDict()
    bint PyGC_Disable()
    bint PyGC_Enable()


cdef int MOST_SLEEPERS = 16  # that one survey looks at
cdef dict hooks = {}
cdef set threads = set()  # addresses: a Thread must die with its thread


def connect(**functions):
    """Give the core the Python functions that it calls back: see `instrument.writing`."""
    hooks.update(functions)


cdef object call_hook(str name, tuple args):
    return hooks[name](*args)


cdef bytes storable(str text, Py_ssize_t limit):
    """A key or a name, without the secrets of any URL or command in it."""
    if ":" in text and (":/" in text or "pipe:" in text):
        text = call_hook("without_secrets", (text,))
    return encoded(text, limit)


@cython.final
@cython.no_gc
cdef class Thread:
    def __cinit__(self):
        self.usage.file.fd = -1
        self.step = -1
        self.context_version = <uint64_t>-1
        self.ambient = ambience.current()
        self.capacity = 31
        self.frames = <Frame*>calloc(self.capacity + 1, sizeof(Frame))
        if self.frames == NULL:
            raise MemoryError()
        threads.add(<size_t><PyObject*>self)

    def __dealloc__(self):
        if latest.thread == <PyObject*>self:
            latest.id, latest.thread = 0, NULL
        if threads is not None:
            threads.discard(<size_t><PyObject*>self)
        if self.frames != NULL:
            self.unwind(0, self.last, False)
        offcpu.end(&self.usage)
        free(self.frames)

    cdef int64_t long_stretch(self, int64_t now) noexcept:
        """Charge the time off the CPU since the last event to the span that was running."""
        if now >= clock.clock.steer_at or now < self.last - LONG_STRETCH_NS:
            now = clock.steer()
        if now <= self.last:  # the counters of two cores may differ a little
            return self.last
        cdef Frame* frame = &self.frames[self.depth]
        cdef int site_bit = offcpu.bit_if_usual(frame.totals, now - self.last)
        if offcpu.trust(&self.usage, site_bit, now):
            return now
        cdef Totals* stage = stage_at_work(self)
        cdef Split split = offcpu.measure(&self.usage, now, now - self.last, site_bit, stage)
        if self.usage.unsurveyed and (self.stage_depth == 0 or self.background and not self.worker):
            survey_threads(self, now)
        cdef int64_t off = split.blocked_ns + split.gil_ns + split.no_core_ns
        cdef Counters* sums
        if frame.totals != NULL:
            frame.off_cpu_ns = off + (frame.off_cpu_ns if frame.flags & MEASURED else 0)
            frame.flags |= MEASURED
            frame.totals.sums.measured_ns += now - self.last
            frame.totals.sums.off_cpu_ns += off
        if self.stage_depth == 0:
            self.no_core_ns = split.no_core_ns
            self.off_cpu.blocked_ns += split.blocked_ns
            self.off_cpu.gil_ns += split.gil_ns
            self.off_cpu.no_core_ns += split.no_core_ns
        elif not self.first:
            sums = &self.frames[self.stage_depth].totals.sums
            sums.blocked_ns += split.blocked_ns
            sums.gil_ns += split.gil_ns
            sums.no_core_ns += split.no_core_ns
        return now

    cdef bint prepare(self) except -1:
        """Catch up with the context and the change count. Is this thread to record now?"""
        cdef uint64_t version = platform.context_version(PyThreadState_Get())
        if self.busy:
            return False
        self.fast_at = 0
        if version != self.context_version:
            self.context_version, self.context_since = version, self.last + 1
            events = sys.modules.get("asyncio.events")
            find_loop = getattr(events, "_get_running_loop", None)
            self.in_task = find_loop is not None and find_loop() is not None
        self.ambient = ambience.current()
        self.tags = self.ambient.tags_json
        if self.resolved_at != change_count() or self.carried is not self.ambient.carried:
            self.resolve()
        self.background = self.worker or self.ambient.background
        if self.journal is None or not self.ambient.enabled:
            return False
        if self.listener is None and self.tracer is None:
            self.fast_at = self.resolved_at
        return True

    cdef int resolve(self) except -1:
        cdef uint64_t at = change_count()
        cdef Author author
        self.busy = True
        try:
            if self.author is None:
                author = Author()
                author.pid, author.tid = getpid(), threading.get_native_id()
                # current_thread() would register a foreign thread with `threading` for good.
                known = threading._active.get(threading.get_ident())
                author.name = encoded(known.name if known is not None else "", 200)
                self.author, self.tid = author, author.tid
            journal, self.listener, self.worker = call_hook("resolve", (self.ambient.carried,))
        finally:
            self.busy = False
        self.use(journal)
        self.resolved_at, self.carried = at, self.ambient.carried
        return 0

    cdef void use(self, Journal journal) noexcept:
        if journal is self.journal:
            return
        self.fast_at = self.resolved_at = 0
        self.journal, self.due, self.looked_at = journal, 0, NULL
        if self.stage_depth == 0:
            self.step = -1
        if journal is not None:
            clock.start()
            journal.name_thread(self.author)
            offcpu.begin(&self.usage, clock.steer())
            offcpu.watch_libraries(&self.usage, self.tid, journal.serial)
            self.last = max(self.last, clock.now())

    cdef int make_room(self, Site site) except -1:
        """After `prepare`: make `ready` true, as far as the limits allow."""
        cdef Frame* frames
        if self.depth >= self.capacity:
            frames = <Frame*>realloc(self.frames, (2 * self.capacity + 1) * sizeof(Frame))
            if frames == NULL:
                raise MemoryError()
            self.frames, self.capacity = frames, 2 * self.capacity
        cdef Journal journal = self.journal
        if journal is None:
            return 0
        if journal.free_count == 0 and journal.slot_count < MAX_SLOTS:
            journal.add_slots()
        if site is not None and site.bound_to != journal.serial:
            journal.bind(site)
        return 0

    cdef bint keep_history(self, Site site, bint first, bint marks_pass) except -1:
        """Before an outermost call, once `site` is bound. False if the last was too recent."""
        cdef Journal journal = self.journal
        cdef int64_t now = max(self.last, clock.now()), cpu
        cdef int error = journal.arena.error
        marks_pass = marks_pass and first and (self.worker or not self.background)
        cdef bint noted = journal.history.note(now, site.totals.site if marks_pass else -1)
        if journal.arena.error != error:
            announce()
        if not noted and self.last < self.due:
            return False
        cpu = platform.read_clock(platform.CLOCK_PROCESS_CPUTIME_ID)
        if self.looked_at == site.totals and not first:
            site.totals.sums.process_cpu_ns += cpu - self.looked_cpu
            site.totals.sums.process_wall_ns += now - self.looked_wall
        self.looked_at, self.looked_wall, self.looked_cpu = site.totals, now, cpu
        self.due = now + journal.history.interval(now)
        return True

    cdef list unwind(self, int depth, int64_t now, bint suspend):
        """Clear the stack above `depth`. Returns the spans taken off it, innermost first."""
        # Before Python 3.12 any allocation may collect, and a finalizer may open a span.
        cdef bint collecting = PyGC_Disable()
        cdef list lifted = []
        cdef Frame* frame
        while self.depth > depth:
            frame = &self.frames[self.depth]
            if frame.flags & DEAD:
                pop(self, frame, frame.children_ns)
            elif frame.outer_stage >= 0:  # left behind by a switch of greenlets or a fork
                self.stage_depth = frame.outer_stage
                self.depth -= 1
            else:
                lifted.append(<object>frame.owner)
                Py_DECREF(<object>frame.owner)
                pop(self, frame, now - frame.start)
                user_spans.lift(<object>frame.owner, frame, self, now, suspend)
        if collecting:
            PyGC_Enable()
        return lifted

    cdef void credit_adopter(self, int64_t duration) noexcept:
        if self.ambient.context == platform.context(PyThreadState_Get()):
            if self.ambient.parent is not None:
                user_spans.add_child(self.ambient.parent, duration)


cdef Totals* stage_at_work(Thread thread) noexcept:
    """Its innermost stage, unless that only takes from a queue."""
    cdef Totals* stage = thread.frames[thread.stage_depth].totals
    return NULL if stage == NULL or stage.sums.deliveries or stage.sums.queue_wait_ns else stage


cdef void survey_threads(Thread own, int64_t now) noexcept:
    cdef Totals* stage
    cdef int at_work = 0
    if not offcpu.begin_survey(now):
        return
    for address in threads:
        thread = <Thread><PyObject*><size_t>address
        stage = NULL if thread is own or thread.journal is None else stage_at_work(thread)
        at_work += stage != NULL
        if stage != NULL and at_work <= MOST_SLEEPERS:
            offcpu.look_at_sleeper(thread.tid, stage)
    # The only thread at work learns nothing, and would use up the turn of one that could see it.
    if at_work or own.stage_depth == 0:
        offcpu.survey(&own.usage, now, at_work == 0)


cdef PyObject* find_thread(PyThreadState* state) noexcept:
    cdef PyObject* storage = PyThreadState_GetDict()
    cdef Thread thread
    if storage == NULL:
        return NULL
    try:
        thread = (<dict>storage).get("pipespan")
        if thread is None:
            thread = (<dict>storage).setdefault("pipespan", Thread())
    except MemoryError:
        PyErr_Clear()
        return NULL
    latest.id, latest.thread = platform.thread_id(state), <PyObject*>thread
    if platform.context_version(state) != thread.context_version:
        thread.fast_at = 0
    return latest.thread


cdef void add_slow(
    Totals* totals, Frame* frame, int64_t self_ns, int64_t step, int flags, Key key
) noexcept:
    cdef Slow* entry = totals.slowest
    cdef bytes text = None if key is None else key.spelled()
    cdef int size = -1 if text is None else min(len(text), <Py_ssize_t>SLOWEST_KEY_BYTES)
    for i in range(<int>SLOWEST):
        if totals.slowest[i].self_ns < entry.self_ns:
            entry = &totals.slowest[i]
    entry.self_ns, entry.start, entry.step, entry.item = self_ns, frame.start, step, frame.item
    entry.flags, entry.key_size = flags, size
    if size > 0:  # the end of a long path tells more than its start
        memcpy(entry.key, <char*>text + len(text) - size, size)
        if size < len(text):
            memcpy(entry.key, b"...", 3)
    totals.slow_floor = self_ns
    for i in range(<int>SLOWEST):
        totals.slow_floor = min(totals.slow_floor, totals.slowest[i].self_ns)


cdef void record_any(
    Journal journal, Frame* frame, int64_t duration, int64_t step, int flags,
    Author author, bytes tags, Key key, bytes notes,
) noexcept:
    cdef Totals* totals = frame.totals
    cdef int64_t self_ns = max(0, duration - frame.children_ns)
    cdef int outcome = flags & OUTCOME_BITS
    cdef int64_t own_ns = max(0, self_ns + (frame.inner_ns if frame.flags & INNER else 0))
    cdef Wide span
    flags = (flags | frame.flags) & STORED_FLAGS
    if journal.tracing:
        memset(&span, 0, sizeof(span))
        span.flags, span.site, span.item, span.step = flags, totals.site, frame.item, step
        span.id, span.parent, span.start = frame.id, frame.parent, frame.start
        span.duration, span.self_ns = duration, self_ns
        span.off_cpu_ns = frame.off_cpu_ns if flags & MEASURED else 0
        span.memory_bytes = frame.memory_bytes if flags & MEMORY else 0
        span.link = frame.link if flags & LINKED else 0
        span.ticket = frame.ticket if flags & TICKETED else 0
        span.occupancy = frame.occupancy if flags & QUEUED else 0
        journal.write(&span, author, tags, key, notes)
    free_slot(journal, frame.slot)
    totals.sums.items += outcome == OK
    totals.sums.exhausted += outcome == EXHAUSTED
    totals.sums.errors += outcome == ERROR
    totals.sums.cancelled += outcome == CANCELLED
    totals.sums.total_ns += duration
    totals.sums.self_ns += self_ns
    if outcome != EXHAUSTED:
        tally(totals, frame, own_ns, step, flags, key)


cdef int install(Ambient ambient) except -1:
    ambience.variable.set(ambient)
    cdef PyObject* thread = this_thread()
    if thread != NULL:
        (<Thread>thread).fast_at = 0
        (<Thread>thread).ambient = ambient
    return 0


def set_ambient(Ambient ambient not None):
    install(ambient)


def current_span_id():
    """The id of the span that one begun now would be a child of; 0 for none."""
    cdef PyObject* found = this_thread()
    cdef Ambient ambient = ambience.current()
    if found == NULL:
        return 0
    cdef Frame* top = &(<Thread>found).frames[(<Thread>found).depth]
    return ambient.parent_id if ambient.parent_id and ambient.since >= top.start else top.id


def measure_costs(Journal scratch not None):
    """Nanoseconds that a span costs here, and that a long stretch adds."""
    cdef Thread thread = Thread()
    cdef Site site = Site("user:")
    cdef Frame* frame
    cdef int64_t start, span_ns = 2**62, stretch_ns = 2**62
    thread.author = Author()
    thread.author.name = b""
    thread.use(scratch)
    thread.make_room(site)
    for _ in range(5):
        start = clock.now()
        for _ in range(100):
            frame = push(thread, site.totals, next_id(scratch), tick(thread), 0, NULL)
            show_open(scratch, frame, 0)
            pop(thread, frame, tick(thread) - frame.start)
            record(thread, scratch, frame, thread.last - frame.start, None)
        span_ns = min(span_ns, (clock.now() - start) // 100)
        start = clock.now()
        offcpu.begin(&thread.usage, start)
        stretch_ns = min(stretch_ns, clock.now() - start)
    return span_ns, stretch_ns


def forget(Journal journal not None):
    """Make every thread let go of `journal`, so that an idle one does not keep it open."""
    for address in list(threads):
        if address in threads and (<Thread><PyObject*><size_t>address).journal is journal:
            (<Thread><PyObject*><size_t>address).use(None)


def after_fork():
    """The child is a new process with no open span, whatever its C stack still holds."""
    cdef Thread thread
    latest.id, latest.thread = 0, NULL
    offcpu.after_fork()
    for address in list(threads):
        if address not in threads:
            continue
        thread = <Thread><PyObject*><size_t>address
        thread.unwind(0, thread.last, False)
        thread.use(None)
        thread.author, thread.first, thread.root_flags, thread.step = None, False, 0, -1
        thread.context_version, thread.resolved_at = <uint64_t>-1, 0
        thread.tracer = None
        offcpu.end(&thread.usage)
