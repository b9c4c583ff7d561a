"""The per-sample path of a plain Dataset and its transforms: see `dataloader/interception.py`."""

cimport cython
from cpython.object cimport Py_TYPE, PyObject, PyTypeObject
from cpython.sequence cimport PySequence_Fast_ITEMS
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from _native.journal.tally_rows cimport create, find as find_tally, length
from _native.journal.writer cimport Journal, Key
from _native.system.platform cimport owned, unlikely
from _native.stages.proxies cimport index_key, next_as_span
from _native.recording.recorder cimport Thread, this_thread
from _native.stages.stage cimport (
    CALL as CALLED, END, Produce, Stage, StageIterator, advance, make_key, raise_stop,
)

from functools import partial
from operator import getitem
from types import FunctionType


cdef extern from "platform.h":
    void make_method_like "ps_make_method_like"(object kind, Py_ssize_t offset) noexcept
    Py_ssize_t PyVectorcall_NARGS(size_t count) noexcept
    PyObject* class_attribute "_PyType_Lookup"(PyTypeObject* kind, object name) noexcept
    object PyMethod_New(object function, object instance)
    object PyObject_Vectorcall(object function, PyObject** args, size_t count, PyObject* names)


cdef enum Role:
    CALL, GETITEM, GETITEMS, ITER, NEXT

METHODS = ("__call__", "__getitem__", "__getitems__", "__iter__", "__next__")


@cython.final
cdef class Targets:
    """The objects that are timed during one fetcher's fetches, each method with its stage."""

    cdef dict stages
    cdef list kept  # so that their addresses stay theirs
    cdef size_t last_key
    cdef Stage last

    def __cinit__(self):
        self.stages, self.kept = {}, []

    def add(self, target, str method, Stage stage not None):
        self.kept.append(target)
        self.stages[key_of(target, METHODS.index(method))] = stage
        self.last_key = 0

    def has(self, target, str method):
        return key_of(target, METHODS.index(method)) in self.stages

    def __len__(self):
        return len(self.stages)

    cdef inline Stage find(self, size_t key):
        if key != self.last_key:
            self.last, self.last_key = <Stage>self.stages.get(key), key
        return self.last


cdef inline size_t key_of(target, int role) noexcept:
    return <size_t><PyObject*>target + role  # objects are more than five bytes apart


cdef Targets set_targets(Targets targets):
    """For this thread, as two loaders may share a dataset. Returns those from before."""
    cdef PyObject* thread = this_thread()
    if thread == NULL:
        return None
    outer, (<Thread>thread).targets = (<Thread>thread).targets, targets
    return <Targets>outer


def stage_of(target, str method):
    return timed_as(this_thread(), target, METHODS.index(method))


cdef inline StageIterator running_call(PyObject* thread):
    if not (<Thread>thread).stage_depth:
        return None
    return <StageIterator>(<Thread>thread).frames[(<Thread>thread).stage_depth].owner


cdef inline Stage timed_as(PyObject* thread, target, int role):
    """None also if the stage is running already, and was reached again through `super()`."""
    if thread == NULL or (<Thread>thread).targets is None:
        return None
    cdef Stage stage = (<Targets>(<Thread>thread).targets).find(key_of(target, role))
    cdef StageIterator running = running_call(thread)
    return None if running is not None and running.stage is stage and role != ITER else stage


cdef inline Key key_of_caller(PyObject* thread):
    cdef StageIterator running = running_call(thread)
    return running.key if running is not None and running.key_item == running.item else None


@cython.final
cdef class Invocation(StageIterator):
    """One call as a span, with borrowed arguments. It is used again, as making one is slow."""

    cdef PyObject* function
    cdef PyObject** args
    cdef Py_ssize_t count
    cdef PyObject* names
    cdef Invocation next_spare

    def __cinit__(self):
        self.produce, self.target, self.manner = <Produce>invoke, <PyObject*>self, CALLED

    cdef tuple inputs(self):
        return tuple([<object>self.args[i] for i in range(self.count)])


cdef object invoke(Invocation call):
    return PyObject_Vectorcall(<object>call.function, call.args, call.count, call.names)


cdef Invocation spare = None


cdef inline object run(
    Thread thread, Stage stage, Key key, function, PyObject** args, Py_ssize_t count,
    PyObject* names, PyObject* fresh,
):
    global spare
    cdef Invocation call = spare
    if call is None:
        call = Invocation()
    else:
        spare = call.next_spare
    call.function, call.args, call.count, call.names = <PyObject*>function, args, count, names
    call.stage, call.pace, call.key = stage, &stage.pace, key
    call.item = call.key_item = stage.calls
    stage.calls += 1
    thread.keyed |= key is not None
    try:
        result = owned(advance(call, fresh))
        return raise_stop(call) if result is END else result
    finally:
        call.stage = call.key = call.held = None
        call.key_counts, call.keys_seen = False, 0
        call.next_spare = spare
        spare = call


@cython.final
cdef class TimedMethod:
    """Stands in a class's dictionary. All but the objects being timed get the original."""

    cdef readonly object original
    cdef void* vectorcall
    cdef object __weakref__
    cdef int role

    def __cinit__(self, original, str method):
        self.original, self.role = original, METHODS.index(method)
        self.vectorcall = <void*>call_method

    # `torch.compile` and `inspect` look into a class's dictionary, and must find a function.
    @property
    def __class__(self):
        return FunctionType

    def __getattr__(self, name):
        return getattr(self.original, name)

    def __reduce__(self):
        """A class that is pickled by value takes the original, and so needs no pipespan."""
        return getitem, ((self.original,), 0)

    def __get__(self, instance, owner):
        if instance is None:
            return self.original
        if timed_as(this_thread(), instance, self.role) is None:
            return PyMethod_New(self.original, instance)
        return PyMethod_New(self, instance)


cdef object call_method(TimedMethod method, PyObject** args, size_t flagged, PyObject* names):
    cdef Py_ssize_t count = PyVectorcall_NARGS(flagged)
    cdef PyObject* thread = this_thread()
    cdef Stage stage = timed_as(thread, <object>args[0], method.role) if count else None
    cdef Key key = None
    if stage is None or (method.role == NEXT and (count > 1 or names != NULL)):
        return PyObject_Vectorcall(method.original, args, count, names)
    if method.role == NEXT:
        return next_as_span(stage, method.original, <object>args[0])
    if method.role == CALL:
        key = key_of_caller(thread)
    elif count > 1:
        key = key_of_index(<Thread>thread, <object>args[1])
    return run(<Thread>thread, stage, key, method.original, args, count, names, NULL)


cdef inline Key key_of_index(Thread thread, index):
    cdef Key key
    if type(index) is int:
        key = make_key(index)
    else:
        key = batch_key(index) if type(index) is list else index_key(index)
    if thread.worker and key is not None and thread.journal is not None:
        note_lookup(thread.journal, key)
    return key


def look_up_each(dataset, list indices not None):
    """`[dataset[i] for i in indices]`, in which each span begins as the one before it ends."""
    cdef PyObject* args[2]
    cdef PyObject* found
    cdef PyObject* thread
    cdef Stage stage
    cdef bint follows = False, is_quick
    cdef list samples = []
    for index in indices:
        found, thread = class_attribute(Py_TYPE(dataset), "__getitem__"), this_thread()
        stage = timed_as(thread, dataset, GETITEM)
        if stage is None or found == NULL or type(<object>found) is not TimedMethod:
            samples.append(dataset[index])
            follows = False
            continue
        # A call whose lines are sampled is followed by work that is no part of the next one.
        is_quick = stage.site is not None and stage.site.countdown > 0
        follows &= type(index) is int and (<Thread>thread).stage_depth > 0
        args[0], args[1] = <PyObject*>dataset, <PyObject*>index
        samples.append(run(
            <Thread>thread, stage, key_of_index(<Thread>thread, index),
            (<TimedMethod>found).original, args, 2, NULL, thread if follows else NULL,
        ))
        follows = is_quick
    return samples


cdef enum:
    LOOKUP_WORDS = 20

cdef str LATEST_LOOKUP = "latest lookup"  # see instrument/reading/tallies.py
cdef uint64_t lookup_journal = 0
cdef int64_t* lookup = NULL


cdef inline int note_lookup(Journal journal, Key key) except -1:
    """A span is stored with its key as it ends, and a worker may not live to see that."""
    global lookup_journal, lookup
    if unlikely(journal.serial != lookup_journal):
        lookup = find_tally(journal, -1, LATEST_LOOKUP)
        if lookup == NULL:
            lookup = create(journal, -1, LATEST_LOOKUP, "", 3 + LOOKUP_WORDS)
        elif length(lookup) != 3 + LOOKUP_WORDS:
            lookup = NULL
        if lookup != NULL:
            lookup[0] = journal.header.pid
        lookup_journal = journal.serial
    cdef Py_ssize_t size = len(key.text), kept = min(size, <Py_ssize_t>(8 * LOOKUP_WORDS))
    if lookup != NULL:
        lookup[1], lookup[2] = key.number, size
        if unlikely(size):
            memcpy(lookup + 3, <char*>key.text + size - kept, kept)
    return 0


cdef TimedMethod example = TimedMethod(None, "__call__")
make_method_like(TimedMethod, <char*>&example.vectorcall - <char*><PyObject*>example)


@cython.final
cdef class Swap:
    """Keeps `stand_in` in a class's dictionary for as long as any thread is in a fetch."""

    cdef type owner
    cdef str name
    cdef object original, stand_in
    cdef Py_ssize_t users
    cdef object __weakref__

    def __cinit__(self, owner, str name not None, original, stand_in):
        self.owner, self.name, self.original, self.stand_in = <type>owner, name, original, stand_in

    cdef int put_in(self) except -1:
        self.replace(self.original, self.stand_in)
        self.users += 1
        return 0

    cdef int take_out(self) except -1:
        self.users -= 1
        return self.replace(self.stand_in, self.original) if self.users == 0 else 0

    def check(self):
        """If the class refuses, better now than in a fetch."""
        self.put_in()
        self.take_out()

    cdef int replace(self, old, new) except -1:
        if type_dict.__get__(self.owner).get(self.name) is old:
            type.__setattr__(self.owner, self.name, new)
        return 0


cdef object type_dict = type.__dict__["__dict__"]


ABSENT = object()  # the value of an attribute that is only there during a fetch


def run_timed(
    Targets targets not None, dict swaps, list lists, dict stand_ins, list slots, function, args
):
    """`function(*args)` with everything in place. Compiled, so that no signal can cut it short.

    A slot is a dictionary, a name, its value, and what stands in for that.
    """
    cdef list transforms, done = []
    cdef dict holder
    outer = set_targets(targets)
    try:
        for swap in swaps:
            (<Swap?>swap).put_in()
            done.append(swap)
        for transforms in lists:
            transforms[:] = [stand_ins.get(<size_t><PyObject*>each, each) for each in transforms]
        for holder, name, value, stand_in in slots:
            if holder.get(name, ABSENT) is value:
                holder[name] = stand_in
        return function(*args)
    finally:
        set_targets(outer)
        for swap in done:
            (<Swap>swap).take_out()
        for transforms in lists:
            transforms[:] = [
                (<TimedFunction>each).__wrapped__ if isinstance(each, TimedFunction) else each
                for each in transforms
            ]
        for holder, name, value, stand_in in slots:
            if holder.get(name) is stand_in and value is ABSENT:
                del holder[name]
            elif holder.get(name) is stand_in:
                holder[name] = value


cdef Key batch_key(list indices):
    keys = []
    for index in indices:
        if type(index) is not int and (index := index_key(index)) is None:
            return None
        keys.append(hex(index) if type(index) is int and index.bit_length() > 2000 else str(index))
    return make_key(",".join(keys))


cdef class TimedFunction:
    """Calls a function, which has no class of its own in which to replace `__call__`."""

    cdef readonly object __wrapped__

    def __init__(self, function):
        self.__wrapped__ = function

    def __call__(self, /, *args, **kwargs):
        cdef PyObject* thread = this_thread()
        cdef Stage stage = timed_as(thread, self.__wrapped__, CALL)
        function = partial(self.__wrapped__, **kwargs) if kwargs else self.__wrapped__
        if stage is None:
            return function(*args)
        return run(
            <Thread>thread, stage, key_of_caller(thread), function, PySequence_Fast_ITEMS(args),
            len(args), NULL, NULL,
        )
