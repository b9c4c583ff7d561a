"""One pass over a source, shared by several branches that may be read from different threads."""

cimport cython
from cpython.pythread cimport (
    NOWAIT_LOCK, PyThread_allocate_lock, PyThread_free_lock, PyThread_get_thread_ident,
    PyThread_release_lock, PyThread_type_lock,
)
from libc.stdint cimport int64_t

from _native.system cimport clock, platform
from _native.pipes.combinators cimport Combinator
from _native.pipes.restart_points cimport RestartPoints, add
from _native.system.platform cimport owned
from _native.stages.proxies cimport open_source
from _native.stages.stage cimport END, Produce, StageIterator, advance

from collections import deque

from _native.stages.running import waited


cdef extern from "Python.h":
    int PyThread_acquire_lock(PyThread_type_lock lock, int wait)
    int PyThread_acquire_lock_timed(PyThread_type_lock lock, long long us, int intr) nogil


@cython.final
cdef class Progress:
    """How far a shared pass has come. It outlives the pass's buffers.

    A branch's marks say which item of the source each of its own is. Their `given` counts what was
    sent to the branch, and `taken` what it has read.
    """

    cdef readonly list marks, starts, opened, left
    cdef readonly int64_t taken
    cdef readonly int64_t reached  # before it was resumed; up to there, buffers have no limit

    def __cinit__(self, list starts not None, int64_t taken=0, int64_t reached=0):
        """A start is `(given, taken)`, or None for a branch that needs nothing more."""
        self.starts, self.taken, self.reached = starts, taken, reached
        self.left, self.opened = [[start is None for start in starts] for _ in range(2)]
        self.marks = [RestartPoints(*(start or ())) for start in starts]
        for marks in self.marks:
            marks.taken = marks.given


@cython.final
cdef class Pass:
    """Sends each item to every branch, or where `route(item)` says.

    `route` returns a branch number, None to drop the item, or a list with an item for each branch.
    `overflow(pass, branch)` is called when `branch` needs a new item and the buffer is full. It
    raises, or returns once it is worth trying again.
    """

    cdef readonly object source
    cdef object route, overflow, failure
    cdef Progress progress
    cdef StageIterator upstream
    cdef readonly list queues  # None for a branch that was closed
    cdef readonly list readers  # the thread that last read each branch; 0 for none yet
    cdef bint drained
    cdef Py_ssize_t limit
    cdef bint shared_items
    cdef PyThread_type_lock lock
    cdef unsigned long holder
    cdef readonly bint abandoned
    cdef public object successor  # weak
    cdef object __weakref__

    def __cinit__(self, source, Progress progress not None, Py_ssize_t limit, route, overflow):
        self.source, self.limit, self.route, self.overflow = source, limit, route, overflow
        self.queues = [None if left else deque() for left in progress.left]
        self.progress, self.readers = progress, [0] * len(self.queues)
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
        if self.limit < 0 or self.progress.taken <= self.progress.reached:
            return False
        for branch, queue in enumerate(self.queues):
            if queue is not None and branch != reader:
                held = max(held, len(queue)) if self.shared_items else held + len(queue)
        return held > self.limit

    cdef int acquire(self) except -1:
        cdef unsigned long me = PyThread_get_thread_ident()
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
        cdef Py_ssize_t branch
        if item is END:
            self.drained, self.upstream = True, None
            return 0
        target = None if self.route is None else self.route(item)
        if self.route is None or type(target) is list:
            self.shared_items = True
            for branch in range(len(self.queues)):
                self.send(item if target is None else target[branch], branch)
        elif target is not None:
            self.send(item, target)
        self.progress.taken += 1
        return 0

    cdef inline int send(self, item, Py_ssize_t branch) except -1:
        cdef RestartPoints marks = self.progress.marks[branch]
        if self.progress.taken < self.progress.reached:
            start = self.progress.starts[branch]
            if start is None or self.progress.taken < start[1]:
                return 0
        add(marks, marks.given, self.progress.taken)
        marks.given += 1
        if (queue := self.queues[branch]) is not None:
            queue.append(item)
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
        (<RestartPoints>self.progress.marks[branch]).taken += 1
        return queue.popleft()

    cpdef int leave(self, Py_ssize_t branch) except -1:
        self.queues[branch] = None
        self.progress.opened[branch] = self.progress.left[branch] = True
        if self.queues.count(None) == len(self.queues):
            self.upstream = self.failure = None
        return 0


@cython.final
cdef class Branch(Combinator):
    """`follow(pass)` is called once its pass has a successor, and gives the one to go on with."""

    cdef Py_ssize_t branch
    cdef object copy, follow, followed
    cdef bint overflowed, resumable

    def __cinit__(self, Pass shared not None, Py_ssize_t branch, copy, follow):
        self.branch, self.copy, self.follow = branch, copy, follow
        self.produce = <Produce>next_branch

    def __del__(self):
        self.resumable = False
        self.release()

    cdef int release(self) except -1:
        cdef Pass shared = self.source if type(self.source) is Pass else None  # not once resumed
        if self.resumable:  # it may go on once the others have caught up
            self.resumable = False
            return 0
        Combinator.release(self)
        if shared is not None:
            if not self.overflowed and (shared.queues[self.branch] or not shared.drained):
                shared.abandoned = True
            shared.leave(self.branch)
        return 0


cdef object next_branch(Branch self):
    if (<Pass>self.source).successor is not self.followed:
        self.source = <Pass?>self.follow(self.source)
        self.followed = (<Pass>self.source).successor
    try:
        item = (<Pass>self.source).take(self.branch)
    except BufferError:
        self.overflowed = self.resumable = (<Pass>self.source).failure is None
        raise
    return item if item is END or self.copy is None else self.copy(item)
