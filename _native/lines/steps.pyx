"""Times the lines of a loop's own frames between two of its waits, with a trace function.

It keeps a tree of the calls that it has seen. A call is entered the first time, and again only if
it has led to a loader or a model. Before Python 3.12, all other calls run untraced.
"""

cimport cython
from cpython.object cimport PyObject
from cpython.pystate cimport PyThreadState, PyThreadState_Get
from cpython.ref cimport Py_DECREF
from cpython.version cimport PY_VERSION_HEX
from libc.stdint cimport int64_t

from _native.system cimport clock
from _native.system.changes cimport idle
from _native.lines.hooking cimport (
    Py_tracefunc, PyFrame_GetCode, PyFrameObject, PyTrace_CALL, PyTrace_EXCEPTION, PyTrace_LINE,
    PyTrace_RETURN, raise_soon, set_trace, take_interrupt, trace_function,
)
from _native.lines.tracer cimport may_trace
from _native.system.errors cimport put_back


cdef extern from "platform.h":
    int PyFrame_GetLineNumber(PyFrameObject* frame)
    bint PyFloat_CheckExact(PyObject* value)
    enum: CO_GENERATOR, CO_COROUTINE, CO_ASYNC_GENERATOR


cpdef enum Kind:  # what has run in a line or a call
    LOADS = 1
    FORWARD = 2
    BACKWARD = 4
    OPTIMIZER = 8
    COLLECTIVE = 16
    COMPILED = 32
    GAVE_A_NUMBER = 64  # as a generator of losses does
    CLOSED = 128  # from `classify` only: never enter it

cdef enum:
    DEEPEST = 200
    MOST_CALLS = 20_000  # in the tree
    MOST_EVENTS = 200_000  # in one gap
    MOST_EXPLORED = 20_000  # events in one call that shows nothing

cdef bint SKIPS_CALLS = PY_VERSION_HEX < 0x030C0000
# What tracing adds, roughly: to a line with its instructions, and to a call.
cdef int LINE_NS = 120, CALL_NS = 500


cdef class Timed:
    cdef public int64_t ns, slowed_ns, count
    cdef public int kinds
    cdef readonly int64_t ran_at  # its latest start, in the order of all starts
    cdef int64_t gap_ns, gap_slowed_ns
    cdef bint touched


@cython.final
cdef class Line(Timed):
    """Its time is without that of its Python calls."""

    cdef readonly int number
    cdef readonly dict calls  # by code
    cdef readonly int64_t model_at  # when it last ran a model, on the scale of `ran_at`


@cython.final
cdef class Call(Timed):
    """The calls of one function from one line. Its time includes all below it."""

    cdef readonly object code, namespace
    cdef readonly dict lines  # by number
    cdef readonly bint enters, is_leaf
    cdef public bint is_wanted  # enter it in the gaps that look for slow lines
    cdef bint keeps_frame


cdef StepTracer current = None  # on one thread at a time


@cython.final
cdef class StepTracer:
    """`classify(frame)` gives the kinds of a call that is new."""

    cdef readonly Call root
    cdef readonly list timed  # all that has a time, for a reader who takes it and sets it to 0
    cdef readonly int64_t changes  # to the tree's shape and kinds
    cdef readonly int64_t cost_ns, gap_ns  # of the last gap
    cdef readonly int kinds
    cdef public object on_model  # called with the line, and the call if there is one
    cdef public object on_generator  # called with the frame of one that was resumed, not closed
    cdef public object awaited  # a code whose return is reported as a model is
    cdef public object count_gradients  # a line that changes its result is part of the model
    cdef object classify, gradients
    cdef PyThreadState* thread
    cdef list calls, lines, touched
    cdef PyFrameObject* frames[DEEPEST]
    cdef int64_t entered_at[DEEPEST]
    cdef int64_t entered_event[DEEPEST]
    cdef bint is_resuming[DEEPEST]  # a generator's frame that has had no event since its call
    cdef Call skipped
    cdef int muted  # frames that are traced only because they cannot be left alone
    cdef int64_t resumer, began, since, events, size, starts
    cdef bint running, looks_inside, is_behind

    def __cinit__(self, classify):
        self.classify, self.root = classify, self.new_call(None, None)
        self.root.enters, self.timed = True, []

    @property
    def is_running(self):
        return self.running and current is self

    def start(self, frame, int kinds, bint looks_inside=False, bint takes_over=False):
        """From within `frame`, which is doing something of these `kinds`. False if it may not."""
        global current
        cdef int64_t began = clock.now()
        if current is not None and current.thread != PyThreadState_Get() and not takes_over:
            return False
        if not may_trace():
            return False
        cdef list frames = []
        while frame is not None:
            frames.append(frame)
            frame = frame.f_back
        if len(frames) >= DEEPEST - 16:
            return False
        self.forget()
        self.calls, self.lines, self.touched = [self.root], [self.line(self.root, 0)], []
        self.skipped, self.muted, self.events, self.kinds, self.cost_ns = None, 0, 0, 0, 0
        self.looks_inside, self.is_behind, self.thread = looks_inside, False, PyThreadState_Get()
        self.since = began
        cdef Call call
        while frames:
            frame = frames.pop()
            call = self.call_at(frame)
            if call.kinds & ~LOADS and call.is_leaf:
                self.skipped, self.muted = call, 1 + len(frames)
                break
            call.enters = not call.is_leaf
            self.push(call, <PyFrameObject*>frame)
            self.lines[-1] = self.line(call, frame.f_lineno or 0)
        self.note(kinds)
        if self.skipped is not None:
            self.skipped.count += 1
            self.found(self.skipped, self.skipped.kinds)
        if self.count_gradients is not None:
            self.gradients = self.count_gradients()
        current, self.running = self, True
        set_trace(on_event)
        if self.skipped is not None and self.may_leave(self.skipped):
            self.leave_alone(frame)
        self.began = self.since = clock.now()
        for depth in range(len(self.calls)):
            self.entered_at[depth] = self.began
        self.cost_ns = self.began - began
        return True

    def stop(self, bint keep):
        """Says whether the gap was whole. Only then, and with `keep`, is its time added up."""
        cdef Timed each
        cdef bint whole = self.is_running and (
            self.resumer != 0 or trace_function() == <Py_tracefunc>on_event
        )
        if whole:
            if self.skipped is not None:
                self.resume()
            self.settle()
            self.gap_ns = self.since - self.began
            for depth in range(1, len(self.calls)):
                self.add(self.calls[depth], self.since - self.entered_at[depth], 0)
        self.take_off()
        if not SKIPS_CALLS:  # there every function runs slower, whether or not it is timed
            self.cost_ns += (self.since - self.began) // 20
        for each in self.touched if whole and keep else ():
            if not each.ns:
                self.timed.append(each)
            each.ns += each.gap_ns
            each.slowed_ns += each.gap_slowed_ns
        self.forget()
        return whole

    def check(self, frame):
        """Ends the gap if a call that is passed over has returned, but its frame was kept."""
        if self.is_running and self.resumer and self.thread == PyThreadState_Get():
            while frame is not None and frame.f_code is not self.skipped.code:
                frame = frame.f_back
            if frame is None:
                self.skipped.keeps_frame = True
                self.take_off()

    def note_loader(self):
        """The call that is running has reached a loader."""
        if not self.is_running:
            return
        if self.skipped is not None:
            self.mark(self.skipped, LOADS)
            self.skipped.enters = not self.skipped.is_leaf
        self.note(LOADS)

    def note_model(self):
        """The line that is running has called a model that has no Python frame."""
        if self.is_running and self.thread == PyThreadState_Get():
            if self.skipped is not None:
                self.mark(self.skipped, FORWARD)
            self.found(self.skipped, FORWARD)

    cdef int forget(self) except -1:
        cdef Timed each
        for each in self.touched or ():
            each.gap_ns = each.gap_slowed_ns = each.touched = 0
        self.touched = []
        return 0

    cdef void take_off(self) noexcept:
        global current
        self.running, self.resumer = False, 0
        if self.thread == PyThreadState_Get() and trace_function() == <Py_tracefunc>on_event:
            set_trace(NULL)
        if current is self:
            current = None

    cdef inline int64_t next_start(self) noexcept:
        self.starts += 1
        return self.starts

    cdef Call new_call(self, code, namespace):
        cdef Call call = Call.__new__(Call)
        self.changes += 1
        self.size += 1
        call.code, call.namespace, call.lines = code, namespace, {}
        return call

    cdef Line line(self, Call call, int number):
        cdef Line line = call.lines.get(number)
        if line is None:
            line = call.lines[number] = Line.__new__(Line)
            self.changes += call.count > 1 or call.kinds != 0
            line.number, line.calls = number, {}
        return line

    cdef Call call_at(self, frame):
        code = <object>PyFrame_GetCode(<PyFrameObject*>frame)
        Py_DECREF(code)
        cdef dict calls = (<Line>self.lines[-1]).calls
        cdef Call call = calls.get(code)
        cdef int kinds
        if call is None:
            kinds = self.classify(frame)
            call = self.new_call(code, frame.f_globals)
            call.kinds, call.is_leaf = kinds & ~CLOSED, kinds & CLOSED
            call.enters = not call.is_leaf and self.size < MOST_CALLS
            call.keeps_frame = code.co_flags & (CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR)
            if self.size < 2 * MOST_CALLS:  # a program may make new code in every step
                calls[code] = call
            self.cost_ns += 4 * CALL_NS
        return call

    cdef inline int add(self, Timed timed, int64_t ns, int64_t slowed_ns) except -1:
        timed.gap_ns += ns
        timed.gap_slowed_ns += slowed_ns
        if not timed.touched:
            timed.touched = True
            self.touched.append(timed)
        return 0

    cdef int settle(self) except -1:
        cdef int64_t now = clock.now()
        self.add(self.lines[-1], now - self.since, 0)
        self.since = now
        if self.count_gradients is not None and self.has_new_gradients():
            self.found(None, FORWARD)
        return 0

    cdef bint has_new_gradients(self) except -1:
        before, self.gradients = self.gradients, self.count_gradients()
        return before != self.gradients

    cdef inline void mark(self, Timed timed, int kinds) noexcept:
        if kinds & ~timed.kinds:
            timed.kinds |= kinds
            self.changes += 1

    cdef void note(self, int kinds) noexcept:
        for depth in range(len(self.calls)):
            self.mark(self.calls[depth], kinds)
            self.mark(self.lines[depth], kinds)

    cdef int found(self, Call call, int kinds) except -1:
        cdef Line line = self.lines[-1]
        kinds &= ~(LOADS | GAVE_A_NUMBER)
        self.kinds |= kinds
        self.note(kinds)
        if kinds & (FORWARD | BACKWARD):
            line.model_at = self.next_start() if call is None else call.ran_at
            if self.on_model is not None:
                self.on_model(line, call)
        return 0

    cdef int push(self, Call call, PyFrameObject* frame) except -1:
        cdef int depth = len(self.calls)
        self.frames[depth], self.entered_at[depth] = frame, self.since
        self.entered_event[depth], self.is_resuming[depth] = self.events, False
        self.calls.append(call)
        self.lines.append(None)
        return 0

    cdef Call pop(self):
        cdef Call call = self.calls.pop()
        cdef int kinds = call.kinds & ~GAVE_A_NUMBER
        self.lines.pop()
        self.add(call, self.since - self.entered_at[len(self.calls)], 0)
        if not kinds & (LOADS | FORWARD) and not kinds & (kinds - 1):
            call.enters = False
        return call

    cdef bint may_leave(self, Call call) noexcept:
        return not call.keeps_frame and (SKIPS_CALLS or call.kinds & COMPILED)

    cdef int leave_alone(self, frame) except -1:
        cdef Resumer resumer = Resumer.__new__(Resumer)
        self.resumer = resumer.number = self.next_start()
        resumer.tracer = self
        frame.f_trace = resumer
        set_trace(NULL)
        return 0

    cdef int resume(self) except -1:
        """The call that was passed over has returned."""
        cdef int64_t now = clock.now()
        cdef Call call = self.skipped
        self.add(call, now - self.since, CALL_NS)
        self.skipped, self.muted, self.since = None, 0, now
        if self.count_gradients is not None and self.has_new_gradients() and not call.kinds:
            self.mark(call, FORWARD)
            self.found(call, FORWARD)
        return 0

    cdef int called(self, frame) except -1:
        self.cost_ns += CALL_NS
        if self.muted:
            self.muted += 1
            return 0
        self.settle()
        cdef Call call = self.call_at(frame)
        call.count, call.ran_at = call.count + 1, self.next_start()
        if (call.enters or call.is_wanted and self.looks_inside) and len(self.calls) < DEEPEST:
            if call.kinds == OPTIMIZER:
                self.found(call, OPTIMIZER)
            self.push(call, <PyFrameObject*>frame)
            self.lines[-1] = self.line(call, PyFrame_GetLineNumber(<PyFrameObject*>frame))
            if self.on_generator is not None:
                self.is_resuming[len(self.calls) - 1] = call.code.co_flags & CO_GENERATOR
            return 0
        if call.kinds & ~(LOADS | GAVE_A_NUMBER):
            self.found(call, call.kinds)
        if self.running:
            self.skip(call, frame)
        return 0

    cdef int first_event(self, PyFrameObject* frame, int what) except -1:
        """It is an exception if the generator is being freed, when nothing may refer to it."""
        cdef int depth = len(self.calls) - 1
        if self.is_resuming[depth] and self.frames[depth] == frame:
            self.is_resuming[depth] = False
            if what != PyTrace_EXCEPTION:
                self.on_generator(<object>frame)
        return 0

    cdef int skip(self, Call call, frame) except -1:
        self.skipped, self.muted, self.since = call, 1, clock.now()
        if self.may_leave(call):
            self.leave_alone(frame)
        return 0

    cdef int catch_up(self, frame) except -1:
        """An exception keeps a frame, and so the frames that it left may have gone unseen."""
        cdef int depth, extra = 0
        cdef Call call
        self.is_behind, inner = False, None
        while frame is not None:
            for depth in range(len(self.calls) - 1, 0, -1):
                call = self.calls[depth]
                if self.frames[depth] == <PyFrameObject*>frame and call.code is frame.f_code:
                    while len(self.calls) > depth + 1:
                        self.pop()
                    if extra:
                        self.skipped, self.muted = self.call_at(inner), extra
                    return 0
            frame, inner, extra = frame.f_back, frame, extra + 1
        self.take_off()
        return 0

    cdef int begins_line(self, PyFrameObject* frame) except -1:
        cdef int depth = len(self.calls) - 1
        cdef Call call = self.calls[depth]
        self.settle()
        cdef Line line = self.line(call, PyFrame_GetLineNumber(frame))
        self.lines[depth] = line
        line.count, line.ran_at = line.count + 1, self.next_start()
        self.add(line, 0, LINE_NS)
        if self.events - self.entered_event[depth] > MOST_EXPLORED and not call.kinds:
            if self.running and not call.is_wanted:
                self.skip(self.pop(), <object>frame)
        return 0

    cdef int returned(self, PyObject* value) except -1:
        if self.muted:
            self.muted -= 1
            return 0 if self.muted else self.resume()
        if len(self.calls) < 3:  # the thread's outermost frame
            self.take_off()
            return 0
        self.settle()
        cdef Call call = self.pop()
        if value != NULL and PyFloat_CheckExact(value) and call.kinds & LOADS:
            self.mark(call, GAVE_A_NUMBER)
        if call.code is self.awaited and self.on_model is not None:
            self.on_model(self.lines[-1], call)
        return 0


@cython.final
@cython.no_gc
cdef class Resumer:
    """Kept by a frame that runs untraced. It goes when the frame does, as the call returns."""

    cdef StepTracer tracer
    cdef int64_t number

    def __call__(self, frame, event, argument):
        """Reached only if the program sets a trace function meanwhile."""

    def __dealloc__(self):
        cdef StepTracer tracer = self.tracer
        if tracer is None or tracer.resumer != self.number:
            return
        tracer.resumer = 0
        if current is not tracer or tracer.thread != PyThreadState_Get() or trace_function():
            tracer.take_off()
            return
        try:
            tracer.resume()
            tracer.is_behind = True
            if tracer.running:
                set_trace(on_event)
        except BaseException as error:
            give_up(tracer, error)


cdef void give_up(StepTracer tracer, error) noexcept:
    """A signal's exception is the program's. Any other only ends the gap."""
    tracer.take_off()
    put_back(error)
    if (interrupt := take_interrupt()) is not None:
        raise_soon(interrupt)


cdef int on_event(PyObject* unused, PyFrameObject* frame, int what, PyObject* value) noexcept:
    cdef StepTracer tracer = current
    if tracer is None or tracer.thread != PyThreadState_Get():
        set_trace(NULL)
        return 0
    tracer.events += 1
    if tracer.events > MOST_EVENTS or what == PyTrace_CALL and idle():
        tracer.take_off()
        return 0
    try:
        if what == PyTrace_LINE and not tracer.muted:  # greenlets switch with no event
            tracer.is_behind = frame != tracer.frames[len(tracer.calls) - 1]
        elif what == PyTrace_CALL and not tracer.muted:  # a line may call on after a missed return
            caller = (<object>frame).f_back
            tracer.is_behind |= <PyFrameObject*>caller != tracer.frames[len(tracer.calls) - 1]
        if tracer.is_behind:
            tracer.catch_up((<object>frame).f_back if what == PyTrace_CALL else <object>frame)
            if not tracer.running:
                return 0
        if tracer.on_generator is not None:
            tracer.first_event(frame, what)
        if what == PyTrace_LINE:
            tracer.cost_ns += LINE_NS
            if not tracer.muted:
                tracer.begins_line(frame)
        elif what == PyTrace_CALL:
            tracer.called(<object>frame)
        elif what == PyTrace_RETURN:
            tracer.returned(value)
    except BaseException as error:
        give_up(tracer, error)
    return 0
