"""A stage's calls as spans: the base of every native iterator, and the work around one call."""

from cpython.exc cimport PyErr_ExceptionMatches, PyErr_Occurred
from cpython.ref cimport Py_INCREF, Py_XDECREF

from _native.system.errors cimport add_note, put_back, take_error
from _native.journal.writer cimport Journal, Site
from _native.journal.layout cimport DETACHED, EXHAUSTED, OK, Slot, Totals
from _native.recording.observation cimport Observation, encode_notes, outcome_of, report
from _native.system.platform cimport owned
from _native.recording.recorder cimport (
    Frame, Thread, begin_step, call_hook, end_step, next_id, pop, push, ready, record,
    record_any, show_open, this_thread, tick,
)
from _native.recording.span cimport restack_all

include "long_chains.pxi"
include "keys.pxi"
include "line_samples.pxi"
include "watching.pxi"

END = object()
shared.end = <PyObject*>END


cdef class Stage:
    """What the core needs of a stage. `instrument.stage.Stage` adds its place in the graph."""

    def __cinit__(self, *args, **kwargs):
        self.scope, self.name, self.inputs = "datapipe", "", ()
        self.marks_passes = True

    def get_site(self):
        if self.site is None:
            self.site = self.describe()
        return self.site

    def reset_site(self):
        self.site = None


cdef class StageIterator:
    def __cinit__(self):
        self.pace = &self.own_pace

    def __dealloc__(self):
        free_doomed()  # by now each subclass has dropped its own references

    def __iter__(self):
        return self

    def __next__(self):
        item = owned(advance(self, NULL))
        if item is END:
            if self.stop is None:
                raise StopIteration
            raise_stop(self)
        return item

    cdef int release(self) except -1:
        """The iteration is over: let go of buffers and sources."""
        return 0

    cdef tuple inputs(self):
        return ()


cdef object raise_stop(StageIterator iterator):
    stop, iterator.stop = iterator.stop, None
    raise StopIteration if stop is None else stop


cdef PyObject* stopped(StageIterator iterator, PyObject* result) noexcept:
    """The call found the end or raised."""
    Py_XDECREF(result)
    error = take_error()
    if isinstance(error, StopIteration):
        if iterator.manner == PROXY:
            iterator.stop, error = error, None
        elif iterator.manner == COMBINATOR:
            # As in a generator: otherwise the user's slip would end the epoch silently.
            cause, error = error, RuntimeError("a function in a datapipe raised StopIteration")
            error.__cause__ = cause
    if error is not None and iterator.stage is not None and not iterator.stage.quiet:
        add_note(error, iterator.stage.name, iterator.item)
    cdef bint whole = error is None and not iterator.over
    iterator.over = True
    try:
        iterator.release()
        if whole and iterator.place is not None:
            iterator.place.end(iterator.item)
    except BaseException as failure:
        error = failure if error is None else error
    if error is not None:
        return put_back(error)
    Py_INCREF(END)
    return shared.end


cdef struct OpenCall:  # what a call must remember even if its frame is taken from it
    int64_t id
    int64_t start
    int depth
    Totals* totals
    Slot* slot


cdef inline Frame* begin_call(
    StageIterator iterator, Thread thread, Journal journal, Site site, int64_t id, int64_t now,
    bint is_outermost,
) noexcept:
    cdef Frame* frame = push(thread, site.totals, id, now, iterator.item, <PyObject*>iterator)
    frame.outer_stage = thread.stage_depth
    if is_outermost:
        begin_step(thread, frame, site, iterator.pace)
    thread.stage_depth = thread.depth
    show_open(journal, frame, thread.tid)
    return frame


cdef inline void pop_call(Thread thread, Frame* frame, int64_t duration, bint delivered) noexcept:
    pop(thread, frame, duration)
    thread.stage_depth, thread.last_call = frame.outer_stage, frame.id
    if unlikely(thread.first):
        frame.totals.sums.first_ns += duration - frame.children_ns
        frame.totals.sums.first_items += delivered


cdef PyObject* recorded(StageIterator iterator, PyObject* fresh) noexcept:
    """A call that is the first act of its consumer's span shares its start time."""
    if likely(fresh != NULL):
        return hot_path(iterator, <Thread>fresh, True, False)
    cdef PyObject* thread = this_thread()
    if unlikely(thread == NULL):
        return iterator.produce(iterator.target)
    if (<Thread>thread).stage_depth:
        return hot_path(iterator, <Thread>thread, False, False)
    return hot_path(iterator, <Thread>thread, False, True)


cdef inline PyObject* hot_path(
    StageIterator iterator, Thread thread, bint shares_start, bint is_outermost
) noexcept:
    """Compiled once for each pair of flags. Bare pointers spare it Cython's reference counting."""
    if unlikely(iterator.stage is None):
        return iterator.produce(iterator.target)
    cdef PyObject* site = <PyObject*>iterator.stage.site
    # Each condition has its own hint, or the compiler lays the usual way out with jumps.
    if (
        unlikely(<Site>site is None) or unlikely(iterator.held is not None)
        or not ready(thread, <Site>site) or unlikely((<Site>site).countdown <= 0)
        or (
            unlikely(iterator.item == 0) or unlikely(thread.last >= thread.due) if is_outermost
            else unlikely((<Site>site).totals.caller < 0)
        )
    ):
        return recorded_slowly(iterator, thread)

    cdef Journal journal = thread.journal
    cdef bytes tags = thread.tags
    cdef int64_t start = thread.last if shares_start else tick(thread), id = next_id(journal), now
    (<Site>site).countdown -= 1
    cdef Frame* frame = begin_call(iterator, thread, journal, <Site>site, id, start, is_outermost)
    cdef Totals* totals = frame.totals
    cdef Slot* slot = frame.slot
    cdef int depth = thread.depth
    cdef OpenCall call
    iterator.fresh = <PyObject*>thread
    cdef PyObject* result = iterator.produce(iterator.target)
    iterator.fresh = NULL

    frame = &thread.frames[depth]
    if (
        unlikely(result == NULL) or unlikely(result == shared.end)
        or unlikely(thread.depth != depth) or unlikely(frame.id != id)
        or unlikely(iterator.stage.key_fn is not None)
    ):
        call = OpenCall(id, start, depth, totals, slot)
        return end_call(iterator, thread, journal, tags, &call, result, None)
    now = tick(thread)
    pop_call(thread, frame, now - start, True)
    if unlikely(thread.keyed) or unlikely(iterator.key is not None):
        record_keyed(iterator, thread, journal, frame, now - start, tags)
    else:
        record(thread, journal, frame, now - start, tags)
    if is_outermost:
        site = <PyObject*>iterator.stage.site
        end_step(thread, frame, <Site>site, iterator.pace, now, True)
    return result


cdef PyObject* recorded_slowly(StageIterator iterator, Thread thread) noexcept:
    cdef Stage stage = iterator.stage
    cdef Observation observation = None
    cdef Journal journal = None
    cdef Tracer tracer = None
    cdef int64_t id = 0
    cdef OpenCall call
    cdef PyObject* result
    afterwards = None
    try:
        if thread.prepare():
            stage.get_site()
            if not thread.stage_depth and (iterator.item == 0 or thread.last >= thread.due):
                afterwards = inspect_loop(thread, stage, iterator.item)
            journal = thread.journal
        if journal is not None:
            id = next_id(journal)
            if thread.listener is not None:
                observation = Observation()
                observation.name, observation.scope, observation.id = stage.name, stage.scope, id
                observation.stage = stage
                observation.start(thread, iterator.inputs())
            thread.make_room(stage.site)
            if thread.journal is not journal or stage.site.bound_to != journal.serial:
                journal = None
                if observation is not None:
                    observation.abandon()
            elif iterator.item or thread.stage_depth and not thread.first:
                tracer = tracer_for(thread, stage)
    except Exception as error:
        journal = None
        try:
            report(error)
        except BaseException as interrupt:
            return put_back(interrupt)
    except BaseException as interrupt:
        return put_back(interrupt)
    if journal is None:
        return iterator.produce(iterator.target)

    cdef bytes tags = thread.tags
    cdef Frame* outer = &thread.frames[thread.stage_depth]
    if thread.stage_depth and stage.site.totals.caller < 0:
        stage.site.totals.caller = journal.number_of(outer.totals)
    cdef int64_t step = thread.step
    cdef Frame* frame = begin_call(
        iterator, thread, journal, stage.site, id, tick(thread), not thread.stage_depth
    )
    call = OpenCall(id, frame.start, thread.depth, frame.totals, frame.slot)
    if stage.aside:
        thread.step = step
    if iterator.held is not None:
        held, iterator.held = iterator.held, None
        restack_all(held, thread)
    if tracer is None and thread.tracer is None:
        result = iterator.produce(iterator.target)
    else:
        result = produce_traced(iterator, thread, tracer)
    result = end_call(iterator, thread, journal, tags, &call, result, observation)
    if tracer is not None:
        result = after_sample(tracer, stage, result)
    if stage.aside:
        thread.step = step
    return result if afterwards is None else after_inspection(afterwards, result)


cdef object inspect_loop(Thread thread, Stage stage, int64_t item):
    """Now and then before an outermost call: add to the history, and let Python look at the loop.

    Python may return a function, which gets a tuple of the item, if any, after the call. It then
    looks at the next call too.
    """
    thread.make_room(stage.site)
    if thread.journal is None or stage.site.bound_to != thread.journal.serial:
        return None
    if not thread.keep_history(stage.site, item == 0, stage.marks_passes):
        return None
    if thread.background:
        return call_hook("inspect_worker", (stage,)) if thread.worker else None
    afterwards = call_hook("inspect_loop", (stage, item))
    if afterwards is not None or stage.aside:
        thread.due = 0
    return afterwards


cdef PyObject* after_inspection(afterwards, PyObject* result) noexcept:
    error = take_error()
    try:
        try:
            afterwards(() if result == NULL or result == shared.end else (<object>result,))
        except Exception as failure:
            report(failure)
    except BaseException as interrupt:
        Py_XDECREF(result)
        return put_back(interrupt)
    return result if error is None else put_back(error)


cdef PyObject* end_call(
    StageIterator iterator, Thread thread, Journal journal, bytes tags, OpenCall* call,
    PyObject* result, Observation observation,
) noexcept:
    """End any call, and hand on its `result` or pending exception."""
    cdef int outcome = OK
    if result == NULL and PyErr_Occurred() == NULL or result == shared.end:
        outcome = EXHAUSTED
    elif result == NULL and iterator.manner == PROXY and PyErr_ExceptionMatches(StopIteration):
        outcome = EXHAUSTED
    error = take_error()
    if error is not None and outcome == OK:
        outcome = outcome_of(type(error))
    try:
        try:
            finish_call(
                iterator, thread, journal, tags, call, observation, outcome,
                <object>result if outcome == OK else error,
            )
        except Exception as failure:
            report(failure)
    except BaseException as interrupt:
        Py_XDECREF(result)
        return put_back(interrupt)
    return result if error is None else put_back(error)


cdef int finish_call(
    StageIterator iterator, Thread thread, Journal journal, bytes tags, OpenCall* call,
    Observation observation, int outcome, value,
) except -1:
    cdef Frame frame
    cdef Key key = None
    cdef bytes notes = None
    cdef int64_t now
    cdef bint stacked
    cdef str error = None if outcome in (OK, EXHAUSTED) else type(value).__name__
    try:
        if outcome != EXHAUSTED:
            key = settle_key(iterator, thread, value, outcome == OK)
    finally:
        now = tick(thread)
        stacked = thread.depth >= call.depth and thread.frames[call.depth].id == call.id
        if stacked:
            if thread.depth > call.depth:
                iterator.held = thread.unwind(call.depth, now, iterator.manner != CALL) or None
            pop_call(thread, &thread.frames[call.depth], now - call.start, outcome == OK)
            frame = thread.frames[call.depth]
            if outcome == OK:
                hand_key_on(iterator, thread, key)
        else:
            frame.id, frame.parent, frame.start, frame.item = call.id, 0, call.start, iterator.item
            frame.totals, frame.slot, frame.children_ns = call.totals, call.slot, 0
            frame.flags = DETACHED
        if not covers_one_sample(iterator):
            key = None
        try:
            if observation is not None:
                observation.end(
                    &frame, now - call.start, outcome, error, value if outcome == OK else None
                )
            notes = encode_notes(None if observation is None else observation.notes, error)
        finally:
            if thread.author is not None:
                record_any(
                    journal, &frame, now - call.start, thread.step, thread.root_flags | outcome,
                    thread.author, tags, key, notes,
                )
            if stacked and frame.outer_stage == 0:
                end_step(thread, &frame, iterator.stage.site, iterator.pace, now, outcome == OK)
    return 0
