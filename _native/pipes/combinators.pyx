"""The iterators of the hot pipes. Each is a class for its state and a function for one item.

Like generators, they open their sources at the first item, and let go of them at the end, at an
error or on `close()`. The functions return END when there are no more items.
"""

cimport cython
from cpython.list cimport PyList_GET_SIZE

from _native.system cimport platform
from _native.journal.writer cimport Key
from _native.pipes.restart_points cimport RestartPoints, add
from _native.system.platform cimport call_one, owned
from _native.stages.proxies cimport open_source
from _native.recording.recorder cimport storable
from _native.stages.stage cimport END, RUNNING, Produce, advance, free_later, set_own_key

from types import GeneratorType

from _native.journal.writer import MAX_KEY_BYTES


cdef class Combinator(StageIterator):
    def __cinit__(self, source, *args):
        self.source, self.target, self.while_running = source, <PyObject*>self, RUNNING

    def __dealloc__(self):
        free_later(self.source)
        free_later(self.upstream)

    def close(self):
        if self.state == RUNNING:
            raise ValueError("iterator already executing")
        self.over = True
        self.release()

    def state_dict(self):
        return self.pipe._state_of(self.place, self.item)

    def load_state_dict(self, state):
        place, source = self.pipe._resume(self.place, state)
        self.close()
        self.source, self.produce, self.key = source, <Produce>next_passed_on, None
        self.place, self.item, self.over = place, 0, False
        self.scope = self.tap = None  # `source` has the new pass's

    def send(self, value):
        return next(self)

    def throw(self, error, value=None, traceback=None):
        self.close()
        raise error if value is None else value

    cdef int open(self) except -1:
        self.fresh = NULL
        self.upstream = open_source(self.source)
        return 0

    cdef int release(self) except -1:
        self.produce = <Produce>finished  # first: a finalizer may let another thread call
        self.source = self.upstream = None
        return 0


cdef object finished(Combinator self):
    return END


cdef object next_passed_on(Combinator self):
    return owned(pull(self))


@cython.final
cdef class Wrap(Combinator):
    """Iterates what `source()` returns."""

    cdef object iterator

    def __cinit__(self, source):
        self.produce = <Produce>start_wrap

    def __dealloc__(self):
        free_later(self.iterator)

    cdef int release(self) except -1:
        Combinator.release(self)
        self.iterator = None
        return 0


cdef object start_wrap(Wrap self):
    self.iterator = iter(self.source())
    self.produce = <Produce>next_wrap
    return next_wrap(self)


cdef object next_wrap(Wrap self):
    return next(self.iterator, END)


@cython.final
cdef class Map(Combinator):
    cdef object function

    def __cinit__(self, source, function):
        self.function, self.produce = function, <Produce>next_map


cdef object next_map(Map self):
    item = owned(pull(self))
    return item if item is END else call_one(self.function, item)


@cython.final
cdef class Filter(Combinator):
    """`judge` turns a verdict that is not a bool into one; `discard` gets dropped items."""

    cdef object predicate, judge, discard
    cdef RestartPoints marks

    def __cinit__(self, source, predicate, judge, discard, RestartPoints marks not None):
        self.predicate, self.judge, self.discard, self.marks = predicate, judge, discard, marks
        self.produce = <Produce>next_filter


cdef object next_filter(Filter self):
    while (item := owned(pull(self))) is not END:
        self.marks.taken += 1
        verdict = call_one(self.predicate, item)
        if verdict is True or (verdict is not False and self.judge(verdict)):
            self.marks.given += 1
            add(self.marks, self.marks.given, self.marks.taken)
            break
        if type(item) is not int and type(item) is not str:
            self.discard(item)
        platform.check_signals()
    return item


@cython.final
cdef class Batch(Combinator):
    cdef Py_ssize_t size
    cdef bint drop_last, drained
    cdef object wrapper

    def __cinit__(self, source, Py_ssize_t size, bint drop_last, wrapper):
        self.size, self.drop_last, self.wrapper = size, drop_last, wrapper
        self.produce = <Produce>next_batch


cdef object next_batch(Batch self):
    cdef list batch = []
    while PyList_GET_SIZE(batch) < self.size and not self.drained:
        item = owned(pull(self))
        if item is END:
            self.drained = True
        else:
            batch.append(item)
    if not batch or (self.drop_last and PyList_GET_SIZE(batch) < self.size):
        return END
    return self.wrapper(batch)


@cython.final
cdef class Unbatch(Combinator):
    """Opens `levels` levels of lists, or all with -1."""

    cdef Py_ssize_t levels
    cdef list opened
    cdef RestartPoints marks

    def __cinit__(self, source, Py_ssize_t levels, RestartPoints marks not None):
        self.levels, self.opened, self.marks = levels, [], marks
        self.produce = <Produce>next_unbatch

    cdef int release(self) except -1:
        Combinator.release(self)
        self.opened = None
        return 0


cdef object next_unbatch(Unbatch self):
    while True:
        if self.opened:
            item, self.fresh = next(self.opened[-1], END), NULL
            if item is END:
                self.opened.pop()
                continue
        elif (item := owned(pull(self))) is END:
            return END
        else:
            add(self.marks, self.marks.given, self.marks.taken)
            self.marks.taken += 1
        if len(self.opened) == self.levels or (self.levels == -1 and not isinstance(item, list)):
            self.marks.given += 1
            return item
        if isinstance(item, list):
            self.opened.append(iter(item))
            platform.check_signals()
        else:
            raise IndexError(
                f"unbatch_level {self.levels} is deeper than the data: "
                f"found {type(item).__name__} where a list should be"
            )


@cython.final
cdef class Expand(Combinator):
    """Yields all of `expand(item)` for each item.

    If `numbered`, `expand` returns `(name, items)`, whose keys are `name:1`, `name:2` and so on.
    `enter` opens a result that is no list, tuple or generator, and notes the restart point for it.
    """

    cdef object expand, items, enter
    cdef bint numbered, begun
    cdef RestartPoints marks

    def __cinit__(self, source, expand, RestartPoints marks=None, bint numbered=False, enter=None):
        self.expand, self.numbered, self.produce = expand, numbered, <Produce>next_expand
        self.marks, self.enter = RestartPoints() if marks is None else marks, enter

    cdef int release(self) except -1:
        Combinator.release(self)
        self.items = None
        return 0


cdef object next_expand(Expand self):
    cdef Key key
    while self.items is None or (item := next(self.items, END)) is END:
        if self.items is not None:
            self.items, self.fresh = None, NULL
            platform.check_signals()
        if (item := owned(pull(self))) is END:
            return END
        self.marks.taken += 1
        items = self.expand(item)
        if self.numbered:
            name, items = items
            key = Key()
            key.text, key.number = storable(name, MAX_KEY_BYTES) + b":", 1
            set_own_key(self, key, True)
        kind = type(items)
        if self.enter is None or kind is list or kind is tuple or kind is GeneratorType:
            if self.begun:  # a resumed pass may begin in the middle of its first input
                add(self.marks, self.marks.given, self.marks.taken - 1)
            self.items = iter(items)
        else:
            self.items = self.enter(items)
        self.begun = True
    self.marks.given += 1
    return item


@cython.final
cdef class Concat(Combinator):
    cdef object rest

    def __cinit__(self, sources):
        self.rest, self.source = iter(sources[1:]), sources[0]
        self.produce = <Produce>next_concat


cdef object next_concat(Concat self):
    while (item := owned(pull(self))) is END:
        self.source, self.upstream = next(self.rest, END), None
        if self.source is END:
            break
    return item


cdef class Lockstep(Combinator):
    cdef list upstreams
    cdef tuple round
    cdef Py_ssize_t position

    def __dealloc__(self):
        free_later(self.upstreams)

    cdef int release(self) except -1:
        Combinator.release(self)
        self.upstreams = self.round = None
        return 0


cdef object next_round(Lockstep self):
    """One item from each source, or END as soon as any has none."""
    if self.upstreams is None:
        self.upstreams, self.fresh = [open_source(source) for source in self.source], NULL
    cdef Py_ssize_t count = len(self.upstreams)
    cdef list items = []
    cdef PyObject* fresh = self.fresh
    for upstream in self.upstreams:
        item = owned(advance(<StageIterator>upstream, fresh))
        fresh = NULL
        if item is END:
            return END
        items.append(item)
    return tuple(items) if count else END


@cython.final
cdef class Zip(Lockstep):
    def __cinit__(self, sources):
        self.produce = <Produce>next_round


@cython.final
cdef class Mux(Lockstep):
    def __cinit__(self, sources):
        self.round, self.produce = (), <Produce>next_mux


cdef object next_mux(Mux self):
    if self.position == len(self.round):
        items = next_round(self)
        if items is END:
            return END
        self.round, self.position = items, 0
    self.position += 1
    return self.round[self.position - 1]
