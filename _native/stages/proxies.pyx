"""Stages whose work is someone else's code: an iterator, a method or a function."""

cimport cython
from cpython.object cimport Py_TYPE, PyObject, PyTypeObject

from _native.system.changes cimport idle
from _native.system.errors cimport add_note
from _native.system.platform cimport owned
from _native.recording.recorder cimport Thread, this_thread
from _native.stages.stage cimport (
    CALL, END, PROXY, Produce, advance, free_later, make_key, raise_stop, set_own_key,
)

import sys
from types import GeneratorType


cdef extern from "platform.h":
    Produce next_slot "ps_next_slot"(PyObject* iterator) noexcept
    bint PyIter_Check(object candidate)
    PyObject* class_attribute "_PyType_Lookup"(PyTypeObject* kind, object name) noexcept


cdef class Proxy(StageIterator):
    """Offers what its iterator offers and no more: `yield from` calls any `close` that it finds."""

    def __cinit__(self, inner, Stage stage):
        if not PyIter_Check(inner):
            raise TypeError(f"iter() returned non-iterator of type '{type(inner).__name__}'")
        self.inner, self.stage, self.manner = inner, stage, PROXY
        self.produce, self.target = <Produce>next_of, <PyObject*>inner
        if type(inner) is GeneratorType or isinstance(inner, StageIterator):
            self.produce = next_slot(<PyObject*>inner)

    def __dealloc__(self):
        free_later(self.inner)

    def __getattr__(self, name):
        return getattr(self.inner, name)


cdef PyObject* next_of(PyObject* iterator) noexcept:
    # Looked up afresh, as a Python class can change its `__next__`.
    return next_slot(iterator)(iterator)


cdef class GeneratorProxy(Proxy):
    def send(self, value):
        return self.resume(self.inner.send, (value,))

    def throw(self, *args):
        return self.resume(self.inner.throw, args)

    def close(self):
        self.over = True
        return self.inner.close()

    cdef object resume(self, method, tuple args):
        cdef Call call = new_call(self.stage, method, args, None)
        call.manner, call.item, call.held, self.held = PROXY, self.item, self.held, None
        call.pace = self.pace
        try:
            return call.run()
        finally:
            self.item, self.held = call.item, call.held


# A loader takes any iterator with these methods for one that can resume, so only pipes' have them.
@cython.final
cdef class PipeProxy(Proxy):
    def state_dict(self):
        return state_of(self)

    def load_state_dict(self, state):
        load_into(self, state)


@cython.final
cdef class PipeGeneratorProxy(GeneratorProxy):
    def state_dict(self):
        return state_of(self)

    def load_state_dict(self, state):
        load_into(self, state)


cdef object state_of(Proxy proxy):
    if proxy.place.keeps_its_own:
        return proxy.inner.state_dict()
    return proxy.pipe._state_of(proxy.place, proxy.item)


cdef int load_into(Proxy proxy, state) except -1:
    if proxy.place.keeps_its_own:
        proxy.inner.load_state_dict(state)
        return 0
    place, inner = proxy.pipe._resume(proxy.place, state)
    earlier = proxy.inner  # its finalizer must find the proxy whole
    proxy.inner, proxy.target, proxy.produce = inner, <PyObject*>inner, <Produce>next_of
    proxy.place, proxy.item, proxy.over, proxy.key = place, 0, False, None
    proxy.scope = proxy.tap = None  # `inner` has the new pass's
    del earlier
    return 0


@cython.final
cdef class Call(StageIterator):
    """One call of a function, as a span of a stage."""

    cdef object function
    cdef tuple args
    cdef dict kwargs

    cdef object run(self):
        result = owned(advance(self, NULL))
        return raise_stop(self) if result is END else result

    cdef tuple inputs(self):
        return self.args


cdef inline Call new_call(Stage stage, function, tuple args, dict kwargs):
    cdef Call call = Call.__new__(Call)
    call.stage, call.function, call.args, call.kwargs = stage, function, args, kwargs
    call.produce, call.target, call.manner = <Produce>apply, <PyObject*>call, CALL
    if stage is not None:
        call.pace = &stage.pace
    return call


cdef object apply(Call call):
    if call.kwargs:
        return call.function(*call.args, **call.kwargs)
    return call.function(*call.args)


cdef StageIterator open_source(source):
    iterator = iter(source)
    return iterator if isinstance(iterator, StageIterator) else Proxy(iterator, None)


def as_stage(iterator, Stage stage not None):
    """`iterator`, with each of its calls a span of `stage`."""
    if isinstance(iterator, StageIterator) and (<StageIterator>iterator).stage is None:
        (<StageIterator>iterator).stage = stage
        return iterator
    return (GeneratorProxy if is_generator(iterator) else Proxy)(iterator, stage)


def as_pass(iterator, Stage stage, pipe, place):
    """The same for a pass over a pipe. With no `stage`, only `place` hears of it."""
    cdef StageIterator made = iterator if isinstance(iterator, StageIterator) else None
    if made is None or isinstance(made, Proxy) or made.stage is not None or made.place is not None:
        made = (PipeGeneratorProxy if is_generator(iterator) else PipeProxy)(iterator, stage)
    made.stage, made.pipe, made.place = stage, pipe, place
    return made


def position_of(StageIterator iterator not None):
    """How many items of its epoch a pass has given, with those before it was resumed."""
    return 0 if iterator.place is None else iterator.place.demand.start + iterator.item


cdef bint is_generator(iterator) except -1:
    kind = type(iterator)
    return hasattr(kind, "send") and hasattr(kind, "throw") and hasattr(kind, "close")


def call(
    Stage stage not None, function, tuple args not None, dict kwargs=None, key=None, item=None
):
    """`function(*args, **kwargs)` as one span of `stage`.

    `key` is the sample's key. `item` is the span's ordinal, by default the count of earlier calls.
    """
    cdef Call timed = new_call(stage, function, args, kwargs)
    timed.item = stage.calls if item is None else item
    stage.calls += 1
    if key is not None and not idle():
        set_own_key(timed, key if type(key) is Key else index_key(key), False)
    return timed.run()


def timed_lookup(method, registered, is_overridden):
    """A `__getitem__` around `method`, for a map-style pipe: a lookup is too brief for Python."""

    def noted(pipe, index):
        return look_up(method, registered, pipe, index)

    @cython.binding(True)
    def __getitem__(pipe, index):
        if class_attribute(Py_TYPE(pipe), "__getitem__") != <PyObject*>__getitem__:
            if is_overridden(pipe, "__getitem__", __getitem__):
                return method(pipe, index)
        if idle():
            return look_up(method, registered, pipe, index)
        return call(registered(pipe), noted, (pipe, index), None, index)

    return __getitem__


cdef inline object look_up(method, registered, pipe, index):
    try:
        return method(pipe, index)
    except Exception as error:
        add_note(error, registered(pipe).name, index)
        raise


cdef Key index_key(index):
    """Only plain values become keys: str() of anything else would run the user's code."""
    kind = type(index)
    if kind is int or kind is str:
        return make_key(index)
    if kind is getattr(sys.modules.get("torch"), "Tensor", None):  # as from torch.randperm
        index = index.item() if index.is_cpu and index.ndim == 0 else None
    elif kind.__module__ == "numpy" and getattr(index, "ndim", None) == 0:
        index = index.item()
    return make_key(index) if type(index) is int or type(index) is str else None


def call_next(Stage stage not None, function, iterator):
    """`function(iterator)` as the `__next__` of a stage, unless it is being timed already."""
    return next_as_span(stage, function, iterator)


cdef object next_as_span(Stage stage, function, iterator):
    cdef PyObject* thread = NULL if idle() else this_thread()
    cdef Call timed
    if thread != NULL and (<Thread>thread).stage_depth:
        owner = <StageIterator>(<Thread>thread).frames[(<Thread>thread).stage_depth].owner
        if owner.stage is stage:
            return function(iterator)
    timed = new_call(stage, function, (iterator,), None)
    timed.manner, timed.item, timed.held, stage.held = PROXY, stage.calls, stage.held, None
    try:
        return timed.run()
    finally:
        stage.calls, stage.held = timed.item, timed.held
