"""User spans: those that a block, a task or a future delimits rather than one C call.

A span in an ordinary block sits on its thread's stack. It leaves the stack, and keeps its frame
in a `Progress`, when it is suspended across a `yield` or outlives its block. A span in an asyncio
task never joins the stack, which all tasks share: it becomes the task's ambient parent.
"""

cimport cython
from cpython.pystate cimport PyThreadState_Get
from cpython.ref cimport Py_DECREF, Py_INCREF

from _native.recording cimport ambient as ambience
from _native.system cimport clock, platform
from _native.system.changes cimport idle
from _native.journal.layout cimport ASYNC, DETACHED, EXHAUSTED, MEASURED, OK, Counters
from _native.recording.observation cimport encode_notes, outcome_of, report
from _native.recording.recorder cimport (
    ADOPTED, DEAD, INNER, adopt, call_hook, count_step, install, next_id, pop, push, ready,
    record, record_any, show_open, this_thread, tick, user_spans,
)
from _native.recording.sites cimport named_site, user_sites

import sys

from _native.recording.observation import OUTCOMES


cdef extern from "blockmethod.h":
    int CO_GENERATOR
    ctypedef object (*Body "ps_method_body")(object span, PyObject** args)
    int add_method "ps_add_method"(object type, const char* name, Body body, int arity) except -1


cdef enum State:
    CLOSED  # not begun, or ended
    UNRECORDED
    STACKED
    IN_TASK
    LOOSE
    SUSPENDED

cdef dict handles = {}
cdef int64_t handles_given = 0


cdef inline void* where() noexcept:
    """Identifies the running task, or else the thread."""
    cdef PyObject* thread = this_thread()
    if thread != NULL and (<Thread>thread).in_task:
        return platform.context(PyThreadState_Get())
    return thread


@cython.final
cdef class Progress:
    """What only some spans need, kept apart so that the ordinary one is small and quick."""

    def __cinit__(self):
        self.item = self.step = self.loop_ns = -1
        self.scope, self.may_await = "user", True


@cython.final
@cython.freelist(16)
cdef class Span:
    """A named span, as a context manager or a decorator.

    >>> import instrument
    >>> with instrument.profile() as prof, instrument.record_function("step"):
    ...     pass
    >>> [event.name for event in prof.function_events]
    ['step']
    """

    def __cinit__(self, name, args=None):
        if type(name) is not str:
            if not isinstance(name, str):
                raise TypeError(f"name must be a str, not {type(name).__name__}")
            name = str.__str__(name)
        self.name, self.args = <str>name, args

    cdef inline Span enter(self):
        if self.blocks == 0 and self.state == CLOSED:
            self.blocks, self.state = 1, UNRECORDED
            if not idle():
                self.open(True, None)
            return self
        return self.enter_again()

    cdef Span enter_again(self):
        if self.blocks == 0 and not self.more().pending:  # from begin(): the block ends it
            self.blocks = 1
            return self
        cdef Span inner = Span(self.name, self.args)
        inner.enter()
        inner.entered_in = where()
        if self.more().nested is None:
            self.progress.nested = []
        self.progress.nested.append(inner)
        return inner

    cdef inline int exit(self, kind) except -1:
        cdef Frame* frame
        cdef int64_t duration
        if self.progress is None:
            if self.state == UNRECORDED:
                self.blocks, self.state = 0, CLOSED
                return 0
            if (
                self.state == STACKED and kind is None and self.args is None
                and self.thread == this_thread() and (<Thread>self.thread).depth == self.depth
            ):
                frame = &(<Thread>self.thread).frames[self.depth]
                duration = tick(<Thread>self.thread) - frame.start
                pop(<Thread>self.thread, frame, duration)
                charge_stage(<Thread>self.thread, duration - frame.children_ns)
                record(<Thread>self.thread, self.journal, frame, duration, self.tags)
                self.blocks, self.state, self.thread, self.journal = 0, CLOSED, NULL, None
                Py_DECREF(self)
                return 0
        return self.leave_block(kind)

    def __call__(self, function):
        return call_hook("decorate", (self.name, self.args, function))

    def end(self):
        """End the span now, from any thread. Ending it again does nothing."""
        self.finish(OK, None)

    def end_on(self, future):
        """Make the span last until `future` settles, even if its block ends first."""
        if not hasattr(future, "add_done_callback"):
            raise TypeError(f"future must have add_done_callback; got {type(future).__name__}")
        if self.state != CLOSED:
            self.more()
            self.progress.pending += 1
            call_hook("end_on", (self, future))
        return future

    def settle(self, str outcome, str error):
        """One future given to `end_on` is done."""
        cdef Progress progress = self.more()
        if self.state == CLOSED:
            return
        progress.pending -= 1
        progress.flags |= ASYNC
        if progress.outcome == OK:
            progress.outcome, progress.error = OUTCOMES.index(outcome), error
        if progress.pending == 0 and self.blocks == 0:
            self.finish(OK, None)

    def was_blocked(self, int64_t ns):
        """A task's span was off the CPU for `ns`, which no stretch of its thread can show."""
        cdef Frame* frame
        if self.state == IN_TASK and ns > 0:
            frame = &self.progress.frame
            frame.off_cpu_ns = ns = min(ns, clock.now() - frame.start - self.progress.children_ns)
            frame.flags |= MEASURED
            frame.totals.sums.measured_ns += clock.now() - frame.start - self.progress.children_ns
            frame.totals.sums.off_cpu_ns += ns
            frame.totals.sums.blocked_ns += ns if frame.item else 0

    def suspend(self):
        """Stop the clock of this span and those inside it, as a generator does at `yield`."""
        cdef Thread thread
        self.more()
        if self.state == STACKED and (<Thread>self.thread).stage_depth < self.depth:
            thread = <Thread>self.thread
            self.progress.held = thread.unwind(self.depth - 1, tick(thread), True)

    def resume(self):
        cdef PyObject* thread = this_thread()
        if self.progress is None or self.progress.held is None or thread == NULL or idle():
            return
        try:
            if (<Thread>thread).prepare():
                held, self.progress.held = self.progress.held, None
                restack_all(held, <Thread>thread)
        except Exception as error:
            report(error)

    @property
    def handle(self):
        """An integer for `instrument.end`. The span is kept until it ends."""
        global handles_given
        if not self.more().handle:
            handles_given += 1
            self.progress.handle = handles_given
            if self.state != CLOSED:
                handles[handles_given] = self
        return self.progress.handle

    @property
    def id(self):
        """The span's id while it is being recorded, else 0."""
        if self.state == STACKED:
            return (<Thread>self.thread).frames[self.depth].id
        return self.progress.frame.id if self.state > STACKED else 0

    cdef Progress more(self):
        if self.progress is None:
            self.progress = Progress()
        return self.progress

    cdef int open(self, bint stacked, tuple inputs) except -1:
        cdef PyObject* thread = this_thread()
        cdef Site site
        if thread == NULL:
            return 0
        if self.progress is None:
            site = user_sites.get(self.name)
            if stacked and site is not None and ready(<Thread>thread, site):
                if not (<Thread>thread).in_task:
                    self.stack(<Thread>thread, site, next_id((<Thread>thread).journal))
                    return 0
        try:
            if (<Thread>thread).prepare():
                site = self.more().site or named_site(self.progress.scope, self.name)
                self.start(<Thread>thread, site, stacked, inputs)
        except Exception as error:
            report(error)
        return 0

    cdef inline void stack(self, Thread thread, Site site, int64_t id) noexcept:
        while thread.frames[thread.depth].flags & DEAD:
            pop(thread, &thread.frames[thread.depth], thread.frames[thread.depth].children_ns)
        cdef Frame* frame = push(thread, site.totals, id, tick(thread), -1, <PyObject*>self)
        Py_INCREF(self)
        frame.outer_stage = -1
        adopt(thread, frame, frame - 1)
        show_open(thread.journal, frame, thread.tid)
        self.journal, self.tags = thread.journal, thread.tags
        self.state, self.thread, self.depth = STACKED, <PyObject*>thread, thread.depth

    cdef int start(self, Thread thread, Site site, bint stacked, tuple inputs) except -1:
        cdef Progress progress = self.progress
        cdef Observation observation
        cdef Ambient ambient = thread.ambient.copy()
        cdef Journal journal = thread.journal
        if journal is None:
            return 0
        cdef int64_t id = next_id(journal)
        if thread.listener is not None:
            observation = progress.observation = Observation()
            observation.name, observation.scope, observation.id = self.name, progress.scope, id
            if inputs is None:
                inputs = () if self.args is None else (self.args,)
            observation.start(thread, inputs)
        thread.make_room(site)
        if thread.journal is not journal or site.bound_to != journal.serial:
            observation, progress.observation = progress.observation, None
            return 0 if observation is None else observation.abandon()
        if progress.loop_ns >= 0 and (progress.item == 0 or thread.last >= thread.due):
            thread.keep_history(site, progress.item == 0, True)
        progress.start = progress.active_ns = progress.children_ns = progress.flags = 0
        progress.outcome, progress.error = OK, None
        cdef Frame* top = &thread.frames[thread.depth]
        if stacked and not (
            thread.in_task and progress.may_await and thread.context_since > top.start
        ):
            self.stack(thread, site, id)
            return 0

        cdef Frame* frame = &progress.frame
        frame.id, frame.parent, frame.start = id, top.id, tick(thread)
        frame.children_ns, frame.item, frame.flags = 0, progress.item, 0
        frame.totals = site.totals
        adopt(thread, frame, top)
        show_open(journal, frame, thread.tid)
        self.journal, self.tags, self.state = journal, thread.tags, LOOSE
        progress.author, progress.start = thread.author, frame.start
        progress.step, progress.flags = thread.step, thread.root_flags | DETACHED
        if site.is_stage and progress.loop_ns >= 0:
            progress.step, progress.flags = site.steps.value, DETACHED
        if stacked:
            self.state, progress.outer = IN_TASK, thread.ambient
            ambient.parent_id, ambient.since, ambient.parent = id, frame.start, self
            ambient.context = platform.context(PyThreadState_Get())
            progress.context_version = thread.context_version
            install(ambient)
        return 0

    cdef void lifted(self, Frame* frame, Thread thread, int64_t now, bint suspend) noexcept:
        cdef Progress progress = self.more()
        charge_stage(thread, now - frame.start - frame.children_ns)
        progress.frame = frame[0]
        progress.start = progress.start or frame.start
        progress.active_ns += now - frame.start
        progress.children_ns += frame.children_ns
        progress.frame.start, progress.frame.children_ns = now, 0
        progress.author, progress.step = thread.author, thread.step
        progress.flags = (progress.flags & ASYNC) | thread.root_flags | DETACHED
        if suspend:
            progress.flags |= ASYNC
        self.state, self.thread = SUSPENDED if suspend else LOOSE, NULL

    cdef void add_child(self, int64_t duration) noexcept:
        if self.state == IN_TASK:
            self.progress.children_ns += duration

    cdef int restack(self, Thread thread) except -1:
        if self.state != SUSPENDED or thread.journal is None:
            return 0
        thread.make_room(None)
        cdef Frame* saved = &self.progress.frame
        cdef Frame* frame = push(thread, saved.totals, saved.id, tick(thread), saved.item, NULL)
        saved.start = frame.start
        frame[0] = saved[0]
        frame.flags &= ~ADOPTED
        Py_INCREF(self)
        self.state, self.thread, self.depth = STACKED, <PyObject*>thread, thread.depth
        return 0

    cdef int leave_stack(self) except -1:
        """Become LOOSE, from whichever thread and however deep in the stack."""
        cdef Thread thread = <Thread>self.thread
        cdef bint own = self.thread == this_thread()
        cdef int64_t now = tick(thread) if own else max(clock.now(), thread.last)
        cdef Frame* frame = &thread.frames[self.depth]
        cdef bint on_top = thread.depth == self.depth
        if on_top or (own and self.progress.clears_above and thread.stage_depth < self.depth):
            thread.unwind(self.depth - 1, now, False)
        else:
            self.lifted(frame, thread, now, False)
            frame.id, frame.totals, frame.flags = frame[-1].id, NULL, DEAD
            Py_DECREF(self)
        if not own:
            self.progress.flags |= ASYNC
        elif on_top:
            self.progress.flags &= ~DETACHED
        return 0

    cdef int leave_task(self) except -1:
        cdef Progress progress = self.progress
        cdef Ambient ambient = ambience.current(), outer = progress.outer
        cdef PyObject* thread = this_thread()
        cdef Frame* top
        cdef int64_t now = max(clock.now(), clock.clock.latest)
        self.state, progress.outer = LOOSE, None
        if platform.context_version(PyThreadState_Get()) != progress.context_version:
            progress.flags |= ASYNC
        elif thread != NULL:
            progress.flags &= ~DETACHED
            top = &(<Thread>thread).frames[(<Thread>thread).depth]
            if top.id == progress.frame.parent:
                now = tick(<Thread>thread)
                top.children_ns += now - progress.frame.start
        progress.active_ns, progress.frame.start = now - progress.frame.start, now
        if ambient.parent is self:
            if outer.parent is not None and outer.context == ambient.context:
                (<Span>outer.parent).add_child(progress.active_ns)
            ambient = ambient.copy()
            ambient.parent_id, ambient.since = outer.parent_id, outer.since
            ambient.parent, ambient.context = outer.parent, outer.context
            install(ambient)
        return 0

    cdef int leave_block(self, kind) except -1:
        cdef Progress progress = self.more()
        cdef Span inner
        cdef void* here = where()
        candidates = []
        for inner in progress.nested or ():
            if inner.entered_in == here:
                candidates.append(inner)
        if self.blocks == 0 and not candidates:  # a generator's block may end on another thread
            candidates = progress.nested
        if candidates:
            inner = candidates[-1]
            progress.nested.remove(inner)
            return inner.leave_block(kind)
        # Spans above a function's block were left there by a generator. Those above a generator's
        # block are its consumer's, and still running.
        if self.state == STACKED and (<Thread>self.thread).depth != self.depth:
            progress.clears_above = not sys._getframe().f_code.co_flags & CO_GENERATOR
        self.blocks = 0
        if kind is not None:
            if progress.scope != "user" and issubclass(kind, StopAsyncIteration):
                return self.finish(EXHAUSTED, None)
            return self.finish(outcome_of(kind), kind.__name__)
        if not progress.pending:
            return self.finish(OK, None)
        if self.state == STACKED:
            self.leave_stack()
        elif self.state == IN_TASK:
            self.leave_task()
        progress.flags |= ASYNC
        return 0

    cdef int finish(self, int outcome, str error) except -1:
        cdef Progress progress = self.more()
        cdef Frame frame
        cdef int64_t duration
        cdef PyObject* thread
        if self.state == STACKED:
            self.leave_stack()
        elif self.state == IN_TASK:
            self.leave_task()
        elif self.state == LOOSE:
            progress.active_ns += max(0, clock.now() - progress.frame.start)
            thread = this_thread()
            if thread == NULL or (<Thread>thread).author is not progress.author:
                progress.flags |= ASYNC
        cdef bint recorded = self.state > UNRECORDED
        cdef Journal journal = self.journal
        cdef Observation observation = progress.observation
        self.state, self.journal, progress.observation = CLOSED, None, None
        progress.pending, progress.held = 0, None
        handles.pop(progress.handle, None)
        if not recorded:
            return 0

        if outcome == OK:
            outcome, error = progress.outcome, progress.error
        frame, duration = progress.frame, progress.active_ns
        frame.start, frame.children_ns = progress.start, progress.children_ns
        if progress.loop_ns >= 0:
            count_step(&frame.totals.sums, duration, frame.item == 0, outcome == OK)
            frame.totals.sums.loop_ns += progress.loop_ns
            frame.totals.ended = frame.start + duration
            if frame.item == 0:
                frame.totals.sums.first_ns += duration - frame.children_ns
                frame.totals.sums.first_items += outcome == OK
            progress.site.steps.value += outcome == OK
        cdef bytes notes = None
        try:
            if observation is not None:
                observation.end(&frame, duration, outcome, error, None)
            notes = encode_notes(with_args(observation, self.args), error)
        except Exception as failure:
            report(failure)
        finally:
            record_any(
                journal, &frame, duration, progress.step, progress.flags | outcome,
                progress.author, self.tags, None, notes,
            )
        return 0


cdef object enter_block(Span span, PyObject** args):
    return span.enter()


cdef object exit_block(Span span, PyObject** args):
    span.exit(<object>args[0])


cdef void lift(span, Frame* frame, Thread thread, int64_t now, bint suspend) noexcept:
    (<Span>span).lifted(frame, thread, now, suspend)


cdef void add_child(span, int64_t duration) noexcept:
    (<Span>span).add_child(duration)


add_method(Span, "__enter__", <Body>enter_block, 0)
add_method(Span, "__exit__", <Body>exit_block, 3)
user_spans.lift, user_spans.add_child = lift, add_child


cdef inline void charge_stage(Thread thread, int64_t self_ns) noexcept:
    """A user span's time is also a cost of the stage around it."""
    cdef Frame* frame = &thread.frames[thread.stage_depth]
    cdef Counters* sums
    if thread.stage_depth:
        frame.inner_ns = self_ns + (frame.inner_ns if frame.flags & INNER else 0)
        frame.flags |= INNER
        sums = &frame.totals.sums
        sums.inner_ns += self_ns
        if thread.first:
            sums.first_ns += self_ns


cdef dict with_args(Observation observation, args):
    cdef dict notes = None if observation is None else observation.notes
    if args is None:
        return notes
    # str() of anything else would run the user's code.
    text = str(args) if type(args) in (str, int, float, bool) else f"<{type(args).__name__}>"
    return {**(notes or {}), "args": text}


cdef int restack_all(list spans, Thread thread) except -1:
    for span in reversed(spans):
        (<Span>span).restack(thread)
    return 0


def begin(name, *inputs):
    """Open a span that lasts until its `end()` or `end_on(future)`, from any thread.

    It is a child of the current span, and does not adopt the spans begun after it.
    """
    cdef Span span = Span(name)
    span.state = UNRECORDED
    if not idle():
        span.more()
        span.open(False, inputs)
    return span


def enter(str scope, str name, args, tuple inputs, bint may_await=True):
    """A span of any scope with its block already entered; the caller owes it `__exit__`."""
    cdef Span span = Span(name, args)
    span.blocks, span.state = 1, UNRECORDED
    if not idle():
        span.more()
        span.progress.scope, span.progress.may_await = scope, may_await
        span.open(True, inputs)
    return span


def enter_stage(Site site not None, str name, int64_t item, int64_t loop_ns):
    """`enter` for one `__anext__`. `loop_ns` is the consumer's time since the last, or -1."""
    cdef Span span = Span(name)
    cdef Progress progress = span.more()
    span.blocks, span.state = 1, UNRECORDED
    progress.site, progress.scope, progress.item, progress.loop_ns = site, "datapipe", item, loop_ns
    span.open(True, ())
    return span


def from_handle(handle):
    """The open span with this handle, or None."""
    return handles.get(handle)
