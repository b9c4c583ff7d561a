"""Notices threads that make no progress, and appends looks at them to files beside their journals.

A kill gives no warning and a stuck thread may hold the GIL, so this runs on a native thread. While
all is well that wakes four times a second and reads a few numbers of each recorded thread.
"""

cimport cython
from cpython.object cimport PyObject
from cpython.pystate cimport PyThreadState, PyThreadState_Get
from cpython.version cimport PY_VERSION_HEX
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcmp, memcpy, strlen
from posix.unistd cimport getpid

from _native.recording.recorder cimport DEAD, Frame, Thread, this_thread
from _native.system cimport clock, platform

import threading


cdef extern from "threads.h" nogil:
    ctypedef struct pthread_t:
        pass
    ctypedef struct NativeThread "ps_Thread":
        pass

    pthread_t pthread_self() noexcept
    bint start_thread "ps_start_thread"(
        NativeThread* thread, void (*work)(void*) noexcept nogil, void* argument
    ) noexcept
    void join_thread "ps_join_thread"(NativeThread* thread) noexcept
    void lock "ps_lock"() noexcept
    void unlock "ps_unlock"() noexcept
    void wake "ps_wake"() noexcept
    void renew_lock "ps_renew_lock"() noexcept
    void doze "ps_doze"(int64_t ns) noexcept
    int CLOCK_MONOTONIC
    int64_t read_clock "ps_read_clock"(int clock) noexcept


cdef extern from "Python.h":
    PyObject* PyThreadState_GetDict()
    void* PyEval_GetFrame()
    int Py_AddPendingCall(int (*function)(void*) noexcept, void* argument) noexcept


cdef enum:
    MOST_PATH_BYTES = 16384
    MOST_SWALLOWED_BYTES = 4096

cdef int64_t TICK_NS = 250_000_000, LONGEST_INTERVAL_NS = 5_000_000_000
cdef int64_t LEAST_PATIENCE_NS = 1_000_000_000, MOST_PATIENCE_NS = 30_000_000_000


cdef struct Watch:  # of one thread. The lock guards it, and keeps that thread's state alive
    Watch* older
    PyObject* thread
    PyThreadState* state
    pthread_t handle
    int64_t tid
    bint is_main
    int64_t watched_since
    char* paths  # each ends with a zero byte, and so does the list; NULL for none
    size_t paths_size
    # The stretch without progress that it is in:
    int64_t mark
    int64_t since
    int64_t earlier_ns[2]  # how long the last two took
    int64_t due
    bint was_seen
    int64_t measured_at  # with `busy`; 0 for not yet
    int64_t busy
    uint64_t place
    int64_t placed_at
    int64_t said_at, said_in, repeat_at
    int64_t listen_at
    bint wants_listener
    int64_t events_left
    char swallowed[MOST_SWALLOWED_BYTES]  # JSON


include "looks.pxi"
include "listening.pxi"


cdef struct Watchdog:
    NativeThread thread, helper
    bint is_stopped, has_helper, helper_is_done
    char paths[MOST_PATH_BYTES]
    Look look


cdef Watch* watches = NULL
cdef Watchdog* running = NULL
cdef int64_t next_tick = 0  # it outlasts a watchdog, as a program may fork more often than that
cdef int64_t new_files = 0  # how often a full one has made way
cdef int pauses = 0
cdef object forking = None  # the frame that called `os.fork`, with its instruction


@cython.final
@cython.no_gc
cdef class Watched:
    """It lives in the thread's own dictionary, which Python clears before the state goes."""

    cdef Watch watch
    cdef Thread thread
    cdef bytes paths
    cdef object make_listener, listener
    cdef int64_t listener_mark

    def __dealloc__(self):
        cdef Watch** link = &watches
        lock()
        while link[0] != NULL and link[0] != &self.watch:
            link = &link[0].older
        if link[0] != NULL:
            link[0] = self.watch.older
        unlock()

    cdef bint hear(self, frame, int what, PyObject* value) except -1:
        """False once it has heard enough."""
        cdef bytes news
        self.watch.events_left -= 1
        if self.watch.events_left < 0 or self.watch.paths == NULL:
            return False
        if mark_of(&self.watch) != self.watch.mark:
            return False
        if self.listener is None or self.listener_mark != self.watch.mark:
            self.listener_mark = self.watch.mark
            self.listener = self.make_listener(frame)
            if self.listener is None:
                return False
        if what == PyTrace_EXCEPTION:
            self.watch.events_left -= EVENTS_PER_EXCEPTION
            news = self.listener(frame, (<tuple>value)[1], (<tuple>value)[2])
            if news is not None and len(news) < MOST_SWALLOWED_BYTES:
                lock()
                memcpy(self.watch.swallowed, <char*>news, len(news) + 1)
                unlock()
        return True


cdef Watched of_this_thread():
    cdef PyObject* storage = PyThreadState_GetDict()
    return None if storage == NULL else (<dict>storage).get("pipespan watch")


cdef inline int64_t now_ns() noexcept nogil:
    return read_clock(CLOCK_MONOTONIC) + clock.clock.unix_offset


cdef inline int64_t mark_of(Watch* watch) noexcept nogil:
    """A number that changes with progress. Within a stage, calls of inner ones are none."""
    if (<Thread>watch.thread).stage_depth:
        return -2 - (<Thread>watch.thread).step
    return (<Thread>watch.thread).last


cdef bint look_if_due(Watchdog* dog, Watch* watch, int64_t now) noexcept nogil:
    """Says whether there is a line to write."""
    cdef int64_t mark = mark_of(watch), last = (<Thread>watch.thread).last, patience
    cdef bint was_seen = watch.was_seen
    if mark != watch.mark:
        if was_seen:
            dog.look.size = 0
            say_head(&dog.look, watch, now)
            say(&dog.look, b',"over":1}\n')
        watch.earlier_ns[1], watch.earlier_ns[0] = watch.earlier_ns[0], now - watch.since
        watch.mark, watch.since = mark, min(now, max(last, watch.watched_since, now - TICK_NS))
        # Where every step takes long, a long step is no news.
        patience = min(2 * min(watch.earlier_ns[0], watch.earlier_ns[1]), MOST_PATIENCE_NS)
        watch.due = watch.since + max(patience, LEAST_PATIENCE_NS)
        watch.was_seen = watch.wants_listener = False
        watch.measured_at = watch.place = watch.listen_at = watch.repeat_at = 0
        watch.swallowed[0] = 0
        return was_seen
    if (<Thread>watch.thread).background and not (<Thread>watch.thread).depth:
        return False  # it waits for work
    if now + TICK_NS < watch.due:
        return False
    if not watch.measured_at:
        watch.measured_at, watch.busy = now, busy_ns(watch.handle, watch.tid)
    if now < watch.due or now == watch.measured_at:
        return False
    watch.due = now + min(max((now - watch.since) // 8, <int64_t>1), LONGEST_INTERVAL_NS)
    if (<Thread>watch.thread).stage_depth and now >= watch.listen_at:
        watch.listen_at = now + (now - watch.since)
        watch.events_left, watch.wants_listener = (now - watch.since) // STALL_NS_PER_EVENT, True
    if not describe(&dog.look, watch, now):
        return False
    watch.was_seen = True
    # Otherwise an idle thread would have the same line written for as long as the job runs.
    if now < watch.repeat_at and watch.placed_at < watch.said_at and watch.said_in == new_files:
        if not (<Thread>watch.thread).stage_depth:
            return False
    watch.said_at, watch.said_in, watch.repeat_at = now, new_files, now + (now - watch.since) // 8
    return True


cdef void tick(Watchdog* dog, int64_t now) noexcept nogil:
    global new_files
    cdef Watch* watch = watches
    cdef char* path
    cdef bint needs_helper = False
    while watch != NULL and not dog.is_stopped:
        if watch.paths == NULL or not look_if_due(dog, watch, now):
            needs_helper |= watch.wants_listener
            watch = watch.older
            continue
        path = <char*>memcpy(dog.paths, watch.paths, watch.paths_size)
        unlock()  # the disk may be what hangs
        while path[0]:
            new_files += append(&dog.look, path)
            path += strlen(path) + 1
        lock()
        watch = watches
    if dog.has_helper and dog.helper_is_done:
        join_thread(&dog.helper)
        dog.has_helper = dog.helper_is_done = False
    if needs_helper and not dog.has_helper and not dog.is_stopped:
        dog.has_helper = start_thread(&dog.helper, begin_listening, &dog.helper_is_done)


cdef void run(void* argument) noexcept nogil:
    global next_tick
    cdef Watchdog* dog = <Watchdog*>argument
    cdef int64_t now
    lock()
    while not dog.is_stopped:
        now = now_ns()
        if now < next_tick:
            doze(next_tick - now)
        else:
            next_tick = now + TICK_NS
            tick(dog, now)
    unlock()
    if dog.has_helper:
        join_thread(&dog.helper)


cdef void start_if_needed() noexcept:
    global running
    cdef Watch* watch = watches
    while watch != NULL and watch.paths == NULL:
        watch = watch.older
    if running != NULL or pauses or watch == NULL:
        return
    running = <Watchdog*>calloc(1, sizeof(Watchdog))
    if running != NULL and not start_thread(&running.thread, run, running):
        free(running)
        running = NULL


cdef void stop() noexcept:
    global running
    cdef Watchdog* dog = running
    if dog == NULL:
        return
    running = NULL
    lock()
    dog.is_stopped = True
    wake()
    unlock()
    if dog.has_helper:
        with nogil:
            join_thread(&dog.thread)
    else:
        join_thread(&dog.thread)
    free(dog)


cdef bytes joined(list paths):
    cdef bytes text = b"".join([path + b"\0" for path in paths])
    return text if 0 < len(text) < MOST_PATH_BYTES else None


def watch(list paths not None, make_listener):
    """From now on, looks at this thread go to these files.

    `make_listener(frame)` is called within a stuck call. It may give a function to call with the
    frame, the exception and its traceback. That may return JSON for the looks that follow.
    """
    global watches
    cdef PyObject* thread = this_thread()
    cdef Watched watched = of_this_thread()
    cdef bytes text = joined(paths)
    if thread == NULL or watched is None and text is None:
        return
    if watched is None:
        watched = Watched()
        watched.thread, watched.make_listener = <Thread>thread, make_listener
        watched.watch.thread, watched.watch.state = thread, PyThreadState_Get()
        watched.watch.handle, watched.watch.tid = pthread_self(), threading.get_native_id()
        watched.watch.is_main = threading.get_ident() == threading.main_thread().ident
        (<dict>PyThreadState_GetDict())["pipespan watch"] = watched
        lock()
        watched.watch.older, watches = watches, &watched.watch
        unlock()
    if watched.watch.paths == NULL or text != watched.paths:
        lock()
        watched.paths = text
        watched.watch.paths = NULL if text is None else <char*>text
        watched.watch.paths_size = 0 if text is None else len(text) + 1
        watched.watch.watched_since = watched.watch.since = now_ns()
        watched.watch.mark, watched.watch.was_seen = -(1 << 62), False
        watched.watch.earlier_ns[0] = 0
        unlock()
    start_if_needed()


def forget(list paths not None):
    """Write no more to these files. The thread ends with the last of them."""
    cdef bytes text = joined(paths)
    cdef bint any_left = False
    if text is None:
        return
    lock()
    cdef Watch* each = watches
    while each != NULL:
        if each.paths != NULL and each.paths_size == <size_t>len(text) + 1:
            if not memcmp(each.paths, <char*>text, each.paths_size):
                each.paths, each.wants_listener = NULL, False
        any_left |= each.paths != NULL
        each = each.older
    unlock()
    if not any_left:
        stop()


def pause():
    """Before a fork, and for good at exit: this process is left with no thread of ours."""
    global pauses
    pauses += 1
    stop()


def resume(frame):
    """After a fork, in the parent. `frame` has called it."""
    global forking, pauses
    if PY_VERSION_HEX >= 0x030C0000 and frame is not None and forking is None:
        if threading.get_ident() == threading.main_thread().ident:
            forking = frame, frame.f_lasti
            if Py_AddPendingCall(resume_after_fork, NULL) == 0:
                return
            forking = None
    pauses = max(0, pauses - 1)
    start_if_needed()


cdef int resume_after_fork(void* unused) noexcept:
    """`os.fork` may count the threads after its handlers have run, and warns if there are two.

    That is from Python 3.12 on. Before it, a pending call that adds itself stops a traced thread.
    """
    global forking, pauses
    if forking is None:
        return 0
    frame = None if PyEval_GetFrame() == NULL else (<object>PyEval_GetFrame()).f_back
    while frame is not None and frame is not forking[0]:
        frame = frame.f_back
    if frame is not None and frame.f_lasti == forking[1]:
        if Py_AddPendingCall(resume_after_fork, NULL) == 0:
            return 0
    forking, pauses = None, max(0, pauses - 1)
    start_if_needed()
    return 0


cdef void abandon() noexcept:
    """In a forked child, before Python frees the other threads' states."""
    global watches, running, pauses
    renew_lock()
    watches, running, pauses = NULL, NULL, 0


def after_fork():
    global forking
    forking = None
    (<dict>PyThreadState_GetDict()).pop("pipespan watch", None)


platform.at_fork(NULL, NULL, abandon)
