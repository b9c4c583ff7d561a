"""A stage's calls as spans: the base of every native iterator, and the work around one call."""

from cpython.exc cimport (
    PyErr_ExceptionMatches, PyErr_Fetch, PyErr_NormalizeException, PyErr_Occurred, PyErr_Restore,
    PyErr_SetString,
)
from cpython.ref cimport Py_INCREF, Py_XDECREF

from _native.journal cimport Journal, encoded
from _native.layout cimport DETACHED, EXHAUSTED, OK, Slot, Totals
from _native.observation cimport Observation, encode_notes, outcome_of, report
from _native.platform cimport owned
from _native.recorder cimport (
    Frame, Thread, begin_step, call_hook, end_step, next_id, pop, push, ready, record, record_any,
    show_open, this_thread, tick,
)
from _native.span cimport restack_all

from _native.journal import MAX_KEY_BYTES


cdef extern from "Python.h":
    int PyException_SetTraceback(PyObject* error, PyObject* traceback)
    PyObject* PyException_GetTraceback(object error)


cdef enum:
    STACK_MARGIN = 96 * 1024

END = object()
shared.end = <PyObject*>END
NOTE_PREFIX = "pipespan: raised in stage "


cdef class Stage:
    """What the core needs of a stage. `instrument.Stage` adds its place in the graph."""

    def __cinit__(self, *args, **kwargs):
        self.scope, self.name, self.inputs = "datapipe", "", ()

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


cdef list doomed = []
cdef int freeing = 0


cdef void free_later(source) noexcept:
    """For an iterator's `__dealloc__` to call on whatever may hold another iterator.

    Freeing a long chain by recursion would overflow the C stack. CPython's trashcan does not
    prevent that for derived types on 3.13.
    """
    doomed.append(source)


cdef void free_doomed() noexcept:
    global freeing
    if freeing < 32:
        freeing += 1
        while doomed:
            doomed.pop()
        freeing -= 1


cdef object raise_stop(StageIterator iterator):
    stop, iterator.stop = iterator.stop, None
    raise StopIteration if stop is None else stop


cdef bint refuse(StageIterator iterator) noexcept:
    """Raise if the iterator is running already or the C stack is nearly used up."""
    cdef uintptr_t here = platform.stack_address(), low = 0, high = 0
    cdef PyObject* found
    if iterator.running:
        PyErr_SetString(ValueError, "iterator already executing")
        return True
    found = this_thread()
    if found == NULL:
        return False
    if not (<Thread>found).stack_known:
        platform.stack_bounds(&(<Thread>found).stack_low, &(<Thread>found).stack_high)
        (<Thread>found).stack_known = True
    low, high = (<Thread>found).stack_low, (<Thread>found).stack_high
    if not low < here < high:  # unknown, or a coroutine library's own stack
        return False
    low += min(<uintptr_t>STACK_MARGIN, (high - low) // 4)
    if here < low:
        PyErr_SetString(RecursionError, "the pipeline has too many stages for this thread's stack")
        return True
    shared.stack_low, shared.stack_room = low, high - low
    return False


cdef object take_error():
    """Take the pending exception, with its traceback."""
    cdef PyObject* kind = NULL
    cdef PyObject* error = NULL
    cdef PyObject* traceback = NULL
    PyErr_Fetch(&kind, &error, &traceback)
    if kind == NULL:
        return None
    PyErr_NormalizeException(&kind, &error, &traceback)
    if traceback != NULL:
        PyException_SetTraceback(error, traceback)
    Py_XDECREF(kind)
    Py_XDECREF(traceback)
    return owned(error)


cdef PyObject* put_back(error) noexcept:
    """Make `error` pending again. Unlike `raise`, this leaves its context and traceback alone."""
    kind = type(error)
    Py_INCREF(kind)
    Py_INCREF(error)
    PyErr_Restore(<PyObject*>kind, <PyObject*>error, PyException_GetTraceback(error))
    return NULL


cpdef void add_note(error, str name, item) noexcept:
    """Name the innermost stage, recording or not. Before Python 3.11 there are no notes."""
    try:
        if isinstance(error, Exception) and not any(
            [str(note).startswith(NOTE_PREFIX) for note in vars(error).get("__notes__", ())]
        ):
            place = f", item {item}" if type(item) is int else ""
            BaseException.add_note(error, f"{NOTE_PREFIX}{name}{place}")
    except Exception:  # the user's exception matters more than our note
        pass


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
    try:
        iterator.release()
    except BaseException as failure:
        error = failure if error is None else error
    if error is not None:
        return put_back(error)
    Py_INCREF(END)
    return shared.end


cdef struct Call:  # what a call must remember even if its frame is taken from it
    int64_t id
    int64_t start
    int depth
    Totals* totals
    Slot* slot


cdef inline void begin_call(
    StageIterator iterator, Thread thread, int64_t id, int64_t now, Call* call
) noexcept:
    cdef Frame* frame = push(
        thread, iterator.stage.site.totals, id, now, iterator.item, <PyObject*>iterator
    )
    frame.outer_stage = thread.stage_depth
    if thread.stage_depth == 0:
        begin_step(thread, frame, iterator.stage.site, iterator.pace)
    thread.stage_depth = thread.depth
    show_open(thread.journal, frame, thread.tid)
    call[0] = Call(id, now, thread.depth, frame.totals, frame.slot)


cdef inline void pop_call(Thread thread, Frame* frame, int64_t duration, bint delivered) noexcept:
    pop(thread, frame, duration)
    thread.stage_depth, thread.last_call = frame.outer_stage, frame.id
    if unlikely(thread.first):
        frame.totals.sums.first_ns += duration - frame.children_ns
        frame.totals.sums.first_items += delivered


cdef PyObject* recorded(StageIterator iterator, PyObject* fresh) noexcept:
    """The hot path. A call that is the first act of its consumer's span shares its start time."""
    cdef PyObject* thread = fresh if fresh != NULL else this_thread()
    cdef PyObject* result
    cdef Frame* frame
    cdef Call call
    cdef int64_t now
    if unlikely(iterator.stage is None or thread == NULL):
        return iterator.produce(iterator.target)
    if unlikely(
        iterator.stage.site is None or iterator.held is not None
        or not ready(<Thread>thread, iterator.stage.site)
        or (iterator.stage.site.totals.caller < 0 and (<Thread>thread).stage_depth)
    ):
        return recorded_slowly(iterator, <Thread>thread)

    cdef Journal journal = (<Thread>thread).journal
    cdef bytes tags = (<Thread>thread).tags
    now = (<Thread>thread).last if fresh != NULL else tick(<Thread>thread)
    begin_call(iterator, <Thread>thread, next_id(journal), now, &call)
    iterator.fresh = thread
    result = iterator.produce(iterator.target)
    iterator.fresh = NULL

    frame = &(<Thread>thread).frames[call.depth]
    if unlikely(
        result == NULL or result == shared.end
        or (<Thread>thread).depth != call.depth or frame.id != call.id
        or iterator.stage.key_fn is not None
    ):
        return end_call(iterator, <Thread>thread, journal, tags, &call, result, None)
    now = tick(<Thread>thread)
    pop_call(<Thread>thread, frame, now - call.start, True)
    if unlikely((<Thread>thread).keyed or iterator.key is not None):
        record_keyed(iterator, <Thread>thread, journal, frame, now - call.start, tags)
    else:
        record(<Thread>thread, journal, frame, now - call.start, tags)
    if frame.outer_stage == 0:
        end_step(<Thread>thread, frame, iterator.stage.site, iterator.pace, now, True)
    return result


cdef void record_keyed(
    StageIterator iterator, Thread thread, Journal journal, Frame* frame, int64_t duration,
    bytes tags,
) noexcept:
    cdef Key key = own_key(iterator, thread)
    hand_key_on(iterator, thread, key)
    if not covers_one_sample(iterator) or key is None:
        record(thread, journal, frame, duration, tags)
    else:
        record_any(
            journal, frame, duration, thread.step, thread.root_flags | OK, thread.author, tags,
            key, None,
        )


cdef PyObject* recorded_slowly(StageIterator iterator, Thread thread) noexcept:
    cdef Stage stage = iterator.stage
    cdef Observation observation = None
    cdef Journal journal = None
    cdef int64_t id = 0
    cdef Call call
    try:
        if thread.prepare():
            stage.get_site()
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
    begin_call(iterator, thread, id, tick(thread), &call)
    if iterator.held is not None:
        held, iterator.held = iterator.held, None
        restack_all(held, thread)
    return end_call(
        iterator, thread, journal, tags, &call, iterator.produce(iterator.target), observation
    )


cdef PyObject* end_call(
    StageIterator iterator, Thread thread, Journal journal, bytes tags, Call* call,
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
    StageIterator iterator, Thread thread, Journal journal, bytes tags, Call* call,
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


cdef Key make_key(value):
    cdef Key key = Key.__new__(Key)
    if type(value) is int and 0 <= value < 2**63:
        key.text, key.number = b"", value
    else:
        key.text, key.number = encoded(str(value), MAX_KEY_BYTES), -1
    return key


cdef int set_own_key(StageIterator iterator, Key key, bint counts) except -1:
    """Give the item being made a key. If it `counts`, later items get the numbers after it."""
    cdef PyObject* thread = this_thread()
    iterator.key, iterator.key_item, iterator.key_counts = key, iterator.item, counts
    iterator.keys_seen = 0
    if thread != NULL and key is not None:
        (<Thread>thread).keyed = True
    return 0


cdef Key settle_key(StageIterator iterator, Thread thread, item, bint delivered):
    """The key of the item that this call made."""
    if not delivered or iterator.stage.key_fn is None:
        return own_key(iterator, thread)
    thread.keyed, iterator.keys_seen = True, 0
    try:
        value = iterator.stage.key_fn(item)
        return None if value is None else make_key(value)
    except Exception as error:
        call_hook("key_failed", (iterator.stage.name, error))
        return None


cdef inline Key own_key(StageIterator iterator, Thread thread):
    """The key that the stage set, or was handed, if it holds for this item. It never raises."""
    cdef Key key = iterator.key, counted
    if key is None:
        return None
    thread.keyed = True
    if iterator.key_item == iterator.item:
        return key
    if iterator.key_counts:
        try:
            counted = Key.__new__(Key)
        except MemoryError:
            return None
        counted.text, counted.number = key.text, key.number + iterator.item - iterator.key_item
        return counted
    # One input may yield several items, but across unrecorded calls it may have changed.
    if iterator.stage.keeps_keys and iterator.key_item == iterator.item - 1:
        iterator.key_item = iterator.item
        return key
    return None


cdef inline void hand_key_on(StageIterator iterator, Thread thread, Key key) noexcept:
    thread.last_key = key
    if thread.stage_depth == 0:
        return
    cdef StageIterator consumer = <StageIterator>thread.frames[thread.stage_depth].owner
    if consumer.stage.keeps_keys and consumer.stage.inputs is not None:
        for source in consumer.stage.inputs:
            if source is iterator.stage:
                consumer.key, consumer.key_item, consumer.key_counts = key, consumer.item, False
                consumer.keys_seen += 1
                return


cdef inline bint covers_one_sample(StageIterator iterator) noexcept:
    """A filter's span may cover several samples, and the slow one may not be the one it kept."""
    cdef int seen = iterator.keys_seen
    iterator.keys_seen = 0
    return seen <= 1
