"""What code inside a stage can say about the call that it runs in. All of it is free when idle."""

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t

from _native.system cimport clock, platform
from _native.system.changes cimport idle
from _native.journal.writer cimport Key, Site
from _native.journal.layout cimport LINKED, QUEUED, TICKETED
from _native.recording.recorder cimport Frame, Thread, storable, this_thread
from _native.stages.stage cimport Stage, StageIterator, make_key, set_own_key

from _native.journal.writer import MAX_KEY_BYTES
from _native.journal.totals import COUNTERS

cdef dict counter_numbers = {name: number for number, name in enumerate(COUNTERS)}


cdef Frame* stage_frame() noexcept:
    """The innermost stage's frame, if what runs now is being recorded."""
    cdef PyObject* thread = NULL if idle() else this_thread()
    if thread == NULL or not (<Thread>thread).stage_depth or not (<Thread>thread).ambient.enabled:
        return NULL
    return &(<Thread>thread).frames[(<Thread>thread).stage_depth]


def is_recording():
    """False if nothing records. True may also mean that this is yet to be found out."""
    return not idle()


def set_key(key, number=None, *, bint counting=False):
    """Name the sample that the running stage is about to yield: `key`, or `key:number`.

    With `counting`, the items after it get the following numbers with no further call. Use it
    once in a pass: a later call is missed if nothing records just then.
    """
    cdef Frame* frame = stage_frame()
    cdef Key made
    if frame == NULL:
        return
    iterator = <StageIterator>frame.owner
    if key is None or type(key) is Key:
        made = key
    elif number is None:
        made = make_key(key)
    else:
        made = Key()
        made.text, made.number = storable(str(key), MAX_KEY_BYTES) + b":", number
        if iterator.key is not None and iterator.key.text == made.text:
            made.text = iterator.key.text  # the journal stores a text again only if it is new
    set_own_key(iterator, made, counting and number is not None)


def take_origin():
    """`(span id, key)` of the stage call that last ended here, for an item bound for a queue."""
    cdef PyObject* thread = NULL if idle() else this_thread()
    if thread == NULL:
        return None
    origin = ((<Thread>thread).last_call, (<Thread>thread).last_key)
    (<Thread>thread).last_call, (<Thread>thread).last_key = 0, None
    return origin


def set_link(int64_t link):
    """The running call's item was made by the span with this id, or with the ticket `-link`."""
    cdef Frame* frame = stage_frame()
    if frame != NULL and link:
        frame.link = link
        frame.flags |= LINKED


def set_ticket(int64_t ticket):
    """Let a consumer that cannot learn the running call's id link to it by this number."""
    cdef Frame* frame = stage_frame()
    if frame != NULL:
        frame.ticket = ticket
        frame.flags |= TICKETED


cpdef void waited(int64_t ns) noexcept:
    """The running call spent `ns` waiting for another thread, which is no cost of its own."""
    cdef Frame* frame = stage_frame()
    if frame != NULL and not (<Thread>this_thread()).first:
        frame.totals.sums.queue_wait_ns += ns


def own_ns():
    """How long the running call has taken so far, without the spans inside it."""
    cdef Frame* frame = stage_frame()
    return 0 if frame == NULL else max(0, clock.now() - frame.start - frame.children_ns)


def is_in_a_stage():
    cdef PyObject* thread = this_thread()
    return thread != NULL and (<Thread>thread).stage_depth > 0


def has_taken_an_item():
    """Has this thread finished a stage's call since anyone last asked?"""
    global seen_call
    cdef PyObject* thread = this_thread()
    cdef int64_t before = seen_call
    seen_call = 0 if thread == NULL else (<Thread>thread).last_call
    return seen_call != before and seen_call != 0


cdef int64_t seen_call = 0


def is_in_first_step():
    return stage_frame() != NULL and (<Thread>this_thread()).first


def add(Stage stage not None, **amounts):
    """Add to counters of `stage`, by their names in layout.pxd, if this thread records."""
    cdef PyObject* found = NULL if idle() else this_thread()
    if found == NULL or not (<Thread>found).prepare():
        return
    cdef Thread thread = <Thread>found
    cdef Site site = stage.get_site()
    cdef int64_t number, value
    for name, amount in amounts.items():
        number, value = counter_numbers[name], amount
        thread.make_room(site)
        if thread.journal is not None and site.bound_to == thread.journal.serial:
            (<int64_t*>&site.totals.sums)[number] += value


def steps_taken(Stage stage not None):
    """It goes up with each item that a loop takes from `stage`. Any thread may ask."""
    return 0 if stage.site is None or stage.site.steps is None else stage.site.steps.value


cpdef void held_up(Stage stage, int64_t ns) noexcept:
    """A thread of `stage` had work for `ns` and did not begin it: it lacked the GIL or a core.

    A task shorter than the switch interval waits for the GIL before its span, not within it.
    """
    cdef PyObject* thread = NULL if idle() else this_thread()
    if thread == NULL or stage is None or stage.site is None or (<Thread>thread).journal is None:
        return
    if stage.site.bound_to == (<Thread>thread).journal.serial:
        stage.site.totals.sums.held_up_ns += max(0, ns - (<Thread>thread).no_core_ns)
        (<Thread>thread).no_core_ns = 0


@cython.final
cdef class Backlog:
    """Adds up the time for which a pool had both a task and a free thread, yet nothing began."""

    cdef Stage stage
    cdef int64_t free, queued, counted_at, held_up_ns

    def __cinit__(self, Stage stage not None, int64_t threads):
        self.stage, self.free = stage, threads

    def resized(self, int64_t change):
        self.count()
        self.free += change

    def submitted(self):
        self.count()
        self.queued += 1

    def started(self):
        self.count()
        self.queued -= 1
        self.free -= 1

    def finished(self):
        self.count()
        self.free += 1
        held_up(self.stage, self.held_up_ns)
        self.held_up_ns = 0

    cdef void count(self) noexcept:
        cdef int64_t now = platform.read_clock(platform.CLOCK_MONOTONIC)
        self.held_up_ns += (now - self.counted_at) * max(0, min(self.free, self.queued))
        self.counted_at = now


def delivered(origin, int64_t waited_ns, int64_t occupancy, int64_t full_ns=0):
    """The running call takes an item off a queue.

    It waited `waited_ns`, found `occupancy` items ready, and the item's producer had been held
    up by a full queue for `full_ns`.
    """
    cdef Frame* frame = stage_frame()
    if frame == NULL:
        return
    frame.occupancy = occupancy
    frame.flags |= QUEUED
    frame.totals.sums.deliveries += 1
    frame.totals.sums.occupancy += occupancy
    frame.totals.sums.queue_full_ns += full_ns
    waited(waited_ns)
    link, key = origin or (0, None)
    set_link(link)
    set_key(key)


def running_stage():
    """The innermost stage being recorded on this thread, or None."""
    cdef Frame* frame = stage_frame()
    return None if frame == NULL else <Stage>(<StageIterator>frame.owner).stage
