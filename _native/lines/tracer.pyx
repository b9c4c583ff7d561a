"""Times the lines of one call of a stage, and of the stages that it calls, with a trace function.

A line's time includes the library code under it. Code runs slower while traced, so that is
estimated too, and `instrument.analysis.lines` takes it off again. A library's own line says
little to the user, so the functions under it are timed as well.
"""

cimport cython
from cpython.ref cimport Py_DECREF
from cpython.version cimport PY_VERSION_HEX

from _native.system cimport clock
from _native.lines.codes cimport (
    CHAIN, COMPILER, COMPREHENSION, PASSES_ON, PROGRAMS, TRANSFORM, Code, known,
)
from _native.lines.hooking cimport (
    Py_tracefunc, PyFrame_GetCode, PyFrameObject, PyTrace_CALL, PyTrace_LINE, PyTrace_RETURN,
    profile_function, set_trace, trace_function,
)
from _native.recording.recorder cimport this_thread

import opcode
import sys
from types import FunctionType


cdef extern from "platform.h":
    int PyFrame_GetLineNumber(PyFrameObject* frame)

cdef enum:
    HITS_OF_A_LOOP = 16
    # How far a call may overdraw its credit: in its own code, and in the stages that it calls.
    OWN_OVERDRAFT_NS = 250_000_000
    INNER_OVERDRAFT_NS = 1_000_000
    DIVING_OVERDRAFT_NS = 500_000  # after that, what a library's line calls runs untraced again
    BRIEF_CALL_NS = 20_000  # its time is only its caller's

# Before 3.12, tracing slows every instruction, and is cheap to switch. From then on, the reverse.
cdef bint SKIPS_CALLS = PY_VERSION_HEX < 0x030C0000
# What it adds, in rough figures, of which only the proportions have to hold on every machine:
# to a line that is timed, to another, to a call, to a unit of bytecode, to a jump within a line.
cdef int TIMED_LINE_NS, OTHER_LINE_NS, CALL_NS, CODE_UNIT_NS, JUMP_NS
TIMED_LINE_NS, OTHER_LINE_NS, CALL_NS, CODE_UNIT_NS, JUMP_NS = {
    10: (35, 100, 80, 14, 0), 11: (42, 90, 200, 9, 0), 12: (70, 65, 150, 0, 20),
}.get(sys.version_info[1], (45, 32, 170, 0, 45))
cdef int FOR_ITER = opcode.opmap["FOR_ITER"]


cdef bint may_trace() except -1:
    """Not while a debugger, coverage or another profiler is at work."""
    if trace_function() != NULL or profile_function() != NULL:
        return False
    if PY_VERSION_HEX >= 0x030C0000:
        for tool in range(6):
            if sys.monitoring.get_tool(tool) is not None:
                return False
    return True


@cython.final
@cython.no_gc
cdef class Tracer:
    cdef void start(self, Thread thread, str file, int64_t credit_ns) noexcept:
        """The stage's frame is on the stack. The lines of `file` are timed, whoever's it is."""
        cdef int64_t began = clock.now()
        self.thread, self.journal, self.kept = thread, thread.journal, []
        self.credit_ns, self.functions = credit_ns, {}
        thread.tracer, thread.fast_at = self, 0
        set_trace(on_event)
        self.switching_ns = clock.now() - began
        self.enter(file)

    cdef void enter(self, str file) noexcept:
        cdef Thread thread = self.thread
        self.level_count += 1
        if self.level_count > DEEPEST_STAGE or thread.journal is not self.journal:
            self.give_up()
        if self.spoilt:
            return
        self.settle()
        self.levels[self.level_count - 1] = Level(
            thread.frames[thread.stage_depth].totals, <PyObject*>file, self.here, self.depth, 0
        )
        self.kept.append(file)
        self.here = Position(NULL, NULL, NULL, False, False, NULL, 0)
        self.here.row = self.row(NULL, 0)
        self.here.row.calls += 1

    cdef int64_t leave(self) noexcept:
        """Returns what tracing added to the call's own time."""
        self.level_count -= 1
        if self.level_count >= DEEPEST_STAGE:
            return 0
        cdef Level* level = &self.levels[self.level_count]
        cdef int64_t slowed_ns = level.slowed_ns
        level.slowed_ns = 0
        if self.untraced is not None:  # something has kept its frame
            known(<PyObject*>self.untraced).kind |= PASSES_ON
        if self.untraced is not None or self.depth != level.depth:
            self.give_up()
        if not self.spoilt:
            self.settle()
            self.here = level.outer
        return slowed_ns

    cdef bint pause(self, during) noexcept:
        """False if nothing is being traced anyway."""
        if self.untraced is not None or trace_function() != <Py_tracefunc>on_event:
            return False
        self.untraced = during
        if SKIPS_CALLS:
            set_trace(NULL)
        return True

    cdef void go_on(self) noexcept:
        self.untraced = None
        if SKIPS_CALLS and self.thread.tracer is self and trace_function() == NULL:
            set_trace(on_event)

    cdef void stop(self) noexcept:
        cdef int64_t began = clock.now()
        if trace_function() == <Py_tracefunc>on_event:
            set_trace(NULL)
        else:  # it was replaced, as by `breakpoint()`, or never came on again
            self.spoilt = True
        if self.thread.tracer is self:
            self.thread.tracer = None
        self.switching_ns += clock.now() - began

    cdef void give_up(self) noexcept:
        self.spoilt = True
        self.stop()

    cdef int64_t now(self) noexcept:
        return clock.now() - self.thread.gc_ns

    cdef void settle(self) noexcept:
        cdef int64_t now = self.now()
        if self.here.row != NULL:
            self.here.row.ns += now - self.since
        self.since = now

    cdef Row* row(self, PyObject* file, int line) noexcept:
        cdef Totals* totals = self.levels[self.level_count - 1].totals
        cdef PyObject* member = self.here.member
        cdef size_t index = (<size_t>file + <size_t>member + <size_t>totals >> 4) * 31 + line
        cdef Row* row
        while True:
            row = &self.rows[index % ROWS]
            if row.totals == NULL:
                break
            if row.line == line and row.file == file:
                if row.totals == totals and row.member == member:
                    return row
            index += 1
        if self.row_count == ROWS - 1:
            self.give_up()
            return row
        self.row_count += 1
        row[0] = Row(totals, file, member, line, TIMED_LINE_NS + 10 * CODE_UNIT_NS, 0, 0, 0, 0)
        if file != NULL:
            self.kept.append(<object>file)
        return row

    cdef int begins_line(self, frame) except -1:
        """Returns what tracing adds to it."""
        self.settle()
        cdef Row* row = self.row(self.here.file, PyFrame_GetLineNumber(<PyFrameObject*>frame))
        cdef int jump_ns = JUMP_NS if row == self.here.row and row.hits and not self.fresh else 0
        self.here.row, self.fresh = row, False
        row.hits += 1
        if row.hits == HITS_OF_A_LOOP and CODE_UNIT_NS:
            row.hit_ns = TIMED_LINE_NS + CODE_UNIT_NS * units_to_next_line(frame)
        return row.hit_ns + jump_ns

    cdef int called(self, frame) except -1:
        code = <object>PyFrame_GetCode(<PyFrameObject*>frame)
        Py_DECREF(code)
        cdef Code found = known(<PyObject*>code)[0]
        cdef PyObject* own_file = self.levels[self.level_count - 1].file
        if found.kind & COMPILER:
            if self.here.row.file != NULL and not found.kind & PASSES_ON:
                return self.run_untraced(frame, code)
            self.saw_compiler = True
            self.give_up()
            return 0
        cdef bint timed = found.kind & PROGRAMS or <object>found.file == <object>own_file
        cdef bint dives = self.is_thorough and self.here.in_library and not timed
        dives &= self.slowed_ns - self.credit_ns < DIVING_OVERDRAFT_NS
        if SKIPS_CALLS and self.here.row.file != NULL and not found.kind & PASSES_ON and not dives:
            if is_all_one_line(frame, code) if found.kind & COMPREHENSION else not timed:
                return self.run_untraced(frame, code)
        self.depth += 1
        if self.depth > DEEPEST_CALL:
            return 0
        self.callers[self.depth - 1] = self.here
        if found.kind & CHAIN:
            self.here.in_chain = True
        elif found.kind & TRANSFORM and self.here.in_chain:
            self.here.in_chain = False
            if not found.kind & PROGRAMS:  # libraries run all their transforms by one method
                member = frame.f_locals.get("self")
                self.kept.append(member)
                self.settle()
                self.here.member = <PyObject*>member
                self.here.row = self.row(self.here.row.file, self.here.row.line)
        self.here.file = self.here.function = NULL
        if dives:
            self.settle()
            self.here.function = <PyObject*>code
            self.here.began = self.here.row.ns - self.here.row.slowed_ns
        if timed:
            self.settle()
            self.here.in_library = not found.kind & PROGRAMS
            self.fresh = True
            self.here.file = found.file
            self.here.row = self.row(found.file, PyFrame_GetLineNumber(<PyFrameObject*>frame))
        return 0

    cdef int run_untraced(self, frame, code) except -1:
        frame.f_trace, self.untraced = Resumer.of(self), code
        set_trace(NULL)
        return 0

    cdef int function_returns(self, frame) except -1:
        self.settle()
        cdef int64_t ns = self.here.row.ns - self.here.row.slowed_ns - self.here.began
        if ns < BRIEF_CALL_NS:
            return 0
        for depth in range(self.depth):  # an outer call of the same function has this time too
            if self.callers[depth].function == self.here.function:
                if self.callers[depth].row == self.here.row:
                    return 0
        module = frame.f_globals.get("__name__")
        if type(module) is str:
            key = self.here.row - self.rows, module, <object>self.here.function
            self.functions.setdefault(key, [0, self.depth])[0] += ns
        return 0


@cython.final
@cython.no_gc
cdef class Resumer:
    """Kept by a frame that runs untraced. It goes when the frame does, as the call returns."""

    cdef Tracer tracer

    @staticmethod
    cdef Resumer of(Tracer tracer):
        cdef Resumer resumer = Resumer.__new__(Resumer)
        resumer.tracer = tracer
        return resumer

    def __call__(self, frame, event, argument):
        """Reached only if the program sets a trace function meanwhile."""

    def __dealloc__(self):
        cdef Tracer tracer = self.tracer
        if tracer is None or tracer.thread.tracer is not tracer:
            return
        if this_thread() == <PyObject*>tracer.thread and trace_function() == NULL:
            tracer.untraced = None
            set_trace(on_event)


cdef int units_to_next_line(frame) except -1:
    cdef int at = frame.f_lasti, until = at
    number = frame.f_lineno
    for start, end, line in frame.f_code.co_lines():
        if start <= until < end and line == number:
            until = end
    return (until - at) // 2


cdef bint is_all_one_line(frame, code) except -1:
    """For a comprehension: it calls none of the program's functions, and no loop is reading it."""
    caller = frame.f_back
    if caller is None or caller.f_code.co_code[caller.f_lasti] == FOR_ITER:
        return False
    if not 0 <= code.co_firstlineno - caller.f_lineno <= 1:
        return False
    for name in code.co_names:
        function = frame.f_globals.get(name)
        if type(function) is FunctionType:
            called = function.__code__
            if known(<PyObject*>called).kind & PROGRAMS:
                return False
    return "self" not in code.co_freevars


cdef int on_event(PyObject* unused, PyFrameObject* frame, int what, PyObject* value) noexcept:
    cdef PyObject* thread = this_thread()
    if thread == NULL or (<Thread>thread).tracer is None:  # in a forked child
        set_trace(NULL)
        return 0
    cdef Tracer tracer = <Tracer>(<Thread>thread).tracer
    cdef Level* level = &tracer.levels[tracer.level_count - 1]
    cdef int64_t cost = 0
    if tracer.level_count == 0 or tracer.spoilt:
        return 0
    if tracer.untraced is not None and not SKIPS_CALLS:
        tracer.switching_ns += OTHER_LINE_NS
        return 0
    if what == PyTrace_LINE and (tracer.here.file == NULL or tracer.depth > DEEPEST_CALL):
        cost = OTHER_LINE_NS
    elif what == PyTrace_LINE or what == PyTrace_CALL:
        try:
            if what == PyTrace_LINE:
                cost = tracer.begins_line(<object>frame)
            else:
                cost = CALL_NS
                tracer.called(<object>frame)
        except Exception:
            tracer.give_up()
    elif what == PyTrace_RETURN and tracer.depth > level.depth:
        if tracer.here.function != NULL and tracer.depth <= DEEPEST_CALL:
            try:
                tracer.function_returns(<object>frame)
            except Exception:
                tracer.give_up()
        tracer.depth -= 1
        if tracer.depth < DEEPEST_CALL:
            if tracer.callers[tracer.depth].row != tracer.here.row:
                tracer.settle()
            tracer.here = tracer.callers[tracer.depth]
    elif what == PyTrace_RETURN:
        tracer.give_up()
    tracer.here.row.slowed_ns += cost
    level.slowed_ns += cost
    tracer.slowed_ns += cost
    if tracer.slowed_ns - tracer.credit_ns > INNER_OVERDRAFT_NS and (
        tracer.slowed_ns - tracer.levels[0].slowed_ns - tracer.credit_ns > INNER_OVERDRAFT_NS
        or tracer.slowed_ns - tracer.credit_ns > OWN_OVERDRAFT_NS
    ):
        tracer.give_up()
    return 0
