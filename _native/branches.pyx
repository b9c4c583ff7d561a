"""One pass over a source, shared by several branches that may be read from different threads."""

cimport cython
from cpython.pythread cimport (
    NOWAIT_LOCK, PyThread_allocate_lock, PyThread_free_lock, PyThread_get_thread_ident,
    PyThread_release_lock, PyThread_type_lock,
)

from _native cimport clock, platform
from _native.combinators cimport Combinator
from _native.platform cimport owned
from _native.proxies cimport open_source
from _native.stage cimport END, Produce, StageIterator, advance

from collections import deque

from _native.running import waited


cdef extern from "Python.h":
    int PyThread_acquire_lock(PyThread_type_lock lock, int wait)
    int PyThread_acquire_lock_timed(PyThread_type_lock lock, long long us, int intr) nogil


@cython.final
@cython.trashcan(True)
cdef class Pass:
    """Sends each item to every branch, or where `route(item)` says.

    `route` returns a branch number, None to drop the item, or a list with an item for each branch.
    `overflow(pass, branch)` is called when `branch` needs a new item and the buffer is full. It
    raises, or returns once it is worth trying again.
    """

    cdef object source, route, overflow, failure
    cdef StageIterator upstream
    cdef readonly list queues  # None for a branch that was closed
    cdef readonly list readers  # the thread that last read each branch; 0 for none yet
    cdef list opened
    cdef bint drained
    cdef Py_ssize_t limit
    cdef bint shared_items
    cdef PyThread_type_lock lock
    cdef long holder
    cdef object __weakref__

    def __cinit__(self, source, Py_ssize_t count, Py_ssize_t limit, route, overflow):
        self.source, self.limit, self.route, self.overflow = source, limit, route, overflow
        self.queues = [deque() for _ in range(count)]
        self.readers, self.opened = [0] * count, [False] * count
        self.shared_items = route is None
        self.lock = PyThread_allocate_lock()
        if self.lock == NULL:
            raise MemoryError()

    def __dealloc__(self):
        if self.lock != NULL:
            PyThread_free_lock(self.lock)

    cdef bint over_limit(self, Py_ssize_t reader) except -1:
        """Would the other branches be left with more than `limit` items?"""
        cdef Py_ssize_t held = 0
        if self.limit < 0:
            return False
        for branch, queue in enumerate(self.queues):
            if queue is not None and branch != reader:
                held = max(held, len(queue)) if self.shared_items else held + len(queue)
        return held > self.limit

    cdef int acquire(self) except -1:
        cdef long me = PyThread_get_thread_ident()
        cdef bint acquired = PyThread_acquire_lock(self.lock, NOWAIT_LOCK)
        if not acquired and self.holder == me:
            raise ValueError("iterator already executing")
        while not acquired:
            start = clock.now()
            with nogil:
                acquired = PyThread_acquire_lock_timed(self.lock, 50_000, 0) == 1
            waited(clock.now() - start)
            if not acquired:
                platform.check_signals()
        self.holder = me
        return 0

    cdef int fetch(self, queue) except -1:
        """Move one item from the source to the queues, unless another thread just has."""
        self.acquire()
        try:
            if not queue and not self.drained:
                if self.upstream is None:
                    self.upstream = open_source(self.source)
                self.distribute(owned(advance(self.upstream, NULL)))
        except BaseException as error:
            # The other branches must not mistake a failed source for a finished one.
            self.failure, self.drained, self.upstream = error, True, None
            raise
        finally:
            self.holder = 0
            PyThread_release_lock(self.lock)
        return 0

    cdef int distribute(self, item) except -1:
        if item is END:
            self.drained, self.upstream = True, None
            return 0
        target = None if self.route is None else self.route(item)
        if self.route is None or type(target) is list:
            self.shared_items = True
            for branch, queue in enumerate(self.queues):
                if queue is not None:
                    queue.append(item if target is None else target[branch])
        elif target is not None and self.queues[target] is not None:
            self.queues[target].append(item)
        return 0

    cdef object take(self, Py_ssize_t branch):
        queue = self.queues[branch]
        self.readers[branch] = PyThread_get_thread_ident()
        while not queue:
            if self.failure is not None:
                raise self.failure
            if self.drained:
                return END
            self.fetch(queue)
            while self.over_limit(branch):
                self.overflow(self, branch)
        return queue.popleft()

    cdef int leave(self, Py_ssize_t branch) except -1:
        self.queues[branch] = None
        if self.queues.count(None) == len(self.queues):
            self.upstream = self.failure = None
        return 0


@cython.final
@cython.trashcan(True)
cdef class Branch(Combinator):
    cdef Py_ssize_t branch
    cdef object copy
    cdef bint overflowed

    def __cinit__(self, Pass shared not None, Py_ssize_t branch, copy):
        self.branch, self.copy, self.produce = branch, copy, <Produce>next_branch

    @staticmethod
    def join(list current not None, Pass fresh not None, Py_ssize_t branch, copy):
        """Open `branch` on the pass in `current`, or on `fresh`. No other thread can cut in."""
        if not current or (<Pass>current[0]).opened[branch]:
            current[:] = [fresh]
        cdef Pass shared = current[0]
        shared.opened[branch] = True
        if all(shared.opened):  # from now on the buffers go with the iterators
            current.clear()
        return Branch(shared, branch, copy)

    def __del__(self):
        self.release()

    cdef int release(self) except -1:
        if self.overflowed:  # it may go on once the others have caught up
            self.overflowed = False
            return 0
        if self.source is not None:
            (<Pass>self.source).leave(self.branch)
        return Combinator.release(self)


cdef object next_branch(Branch self):
    try:
        item = (<Pass>self.source).take(self.branch)
    except BufferError:
        self.overflowed = (<Pass>self.source).failure is None
        raise
    return item if item is END or self.copy is None else self.copy(item)
