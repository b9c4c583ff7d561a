# One look at a thread, as a line of JSON that `instrument/reading/looks.py` reads.
# Part of watchdog.pyx. None of it needs the GIL.

from libc.stdio cimport rename, snprintf
from posix.fcntl cimport O_APPEND, O_CLOEXEC, O_CREAT, O_WRONLY, open
from posix.stat cimport fstat, struct_stat
from posix.unistd cimport close, write

from _native.journal.layout cimport Header, Totals
from _native.journal.writer cimport Journal, Key
from _native.stages.stage cimport StageIterator


cdef extern from "looks.h" nogil:
    ctypedef struct Look "ps_Look":
        size_t size
        char* text

    bint begin_look "ps_begin_look"(Look* look) noexcept
    bint end_look "ps_end_look"(Look* look) noexcept
    bint peek "ps_peek"(Look* look, void* into, void* source, size_t size) noexcept
    void say "ps_say"(Look* look, const char* format, ...) noexcept
    void say_text "ps_say_text"(Look* look, char* source, int64_t count, int width) noexcept
    void say_bytes "ps_say_bytes"(Look* look, PyObject* text) noexcept
    uint64_t say_stack "ps_say_stack"(Look* look, PyThreadState* state) noexcept
    bint holds_gil "ps_holds_gil"(PyThreadState* state) noexcept
    int64_t busy_ns "ps_busy_ns"(pthread_t thread, int64_t tid) noexcept


cdef enum:
    MOST_SPANS = 24
    FULL_FILE_BYTES = 256 << 10
    ROOM_FOR_AN_ITERATOR = 64  # in words


cdef bint describe(Look* look, Watch* watch, int64_t now) noexcept nogil:
    """False if it has failed."""
    cdef int64_t busy = busy_ns(watch.handle, watch.tid)
    cdef uint64_t place = 0
    cdef size_t before
    if not begin_look(look):
        return False
    say_head(look, watch, now)
    say(
        look, b',"main":%d,"background":%d,"window":%lld,"busy":%lld,"swallowed":%s,"spans":[',
        <int>watch.is_main, <int>(<Thread>watch.thread).background,
        <long long>(now - watch.measured_at), <long long>(busy - watch.busy if busy >= 0 else -1),
        &watch.swallowed[0] if watch.swallowed[0] else <char*>b"[]",
    )
    watch.measured_at, watch.busy = now, busy
    say_spans(look, watch.thread)
    say(look, b'],"last_id":%lld', <long long>last_id(look, watch.thread))
    say(look, b',"stack":[')
    before = look.size
    for _ in range(3):
        if (place := say_stack(look, watch.state)):
            break
        look.size = before
    if place != watch.place:
        watch.place, watch.placed_at = place, now if watch.was_seen else watch.since
    say(
        look, b'],"still_since":%lld,"gil":%d}\n', <long long>watch.placed_at,
        <int>holds_gil(watch.state),
    )
    return end_look(look)


cdef void say_head(Look* look, Watch* watch, int64_t now) noexcept nogil:
    say(
        look, b'\n{"pid":%lld,"tid":%lld,"since":%lld,"at":%lld', <long long>getpid(),
        <long long>watch.tid, <long long>watch.since, <long long>now,
    )


cdef int64_t last_id(Look* look, PyObject* thread) noexcept nogil:
    """Of the latest span in the thread's journal; 0 before its first."""
    cdef PyObject* journal = <PyObject*>(<Thread>thread).journal
    cdef Header* header
    cdef int64_t id
    if journal == <PyObject*>None or not (
        peek(look, &header, &(<Journal>journal).header, sizeof(header))
        and peek(look, &id, &header.last_id, sizeof(id))
    ):
        return 0
    return id


cdef void say_spans(Look* look, PyObject* thread) noexcept nogil:
    """The outermost first. Of very many, those in the middle are left out."""
    cdef Frame frame
    cdef Totals totals
    cdef int depth = (<Thread>thread).depth, said = 0, i
    for i in range(1, depth + 1):
        if MOST_SPANS // 2 < i <= depth - MOST_SPANS // 2:
            continue
        if not (
            peek(look, &frame, (<Thread>thread).frames + i, sizeof(Frame))
            and peek(look, &totals, frame.totals, sizeof(Totals))
        ):
            return
        if frame.flags & DEAD:
            continue
        say(
            look, b'%s{"id":%lld,"start":%lld,"item":%lld,"returned":%lld,"cancelled":%lld,',
            <char*>b"," if said else <char*>b"", <long long>frame.id, <long long>frame.start,
            <long long>frame.item, <long long>(totals.sums.items + totals.sums.exhausted),
            <long long>totals.sums.cancelled,
        )
        say(look, b'"site":')
        say_text(look, <char*>(frame.totals + 1), totals.key_size, 0)
        if frame.outer_stage >= 0:
            say(look, b',"stage":1')
            say_key(look, frame.owner)
        say(look, b"}")
        said += 1


cdef void say_key(Look* look, PyObject* owner) noexcept nogil:
    """The latest key that the stage has, and the item that it belongs to."""
    cdef void* iterator_copy[ROOM_FOR_AN_ITERATOR]
    cdef void* key_copy[ROOM_FOR_AN_ITERATOR]
    cdef PyObject* iterator = <PyObject*>iterator_copy
    cdef PyObject* key = <PyObject*>key_copy
    if not (
        peek(look, iterator, owner, min(sizeof(StageIterator), sizeof(iterator_copy)))
        and <PyObject*>(<StageIterator>iterator).key != <PyObject*>None
        and peek(look, key, <PyObject*>(<StageIterator>iterator).key, sizeof(Key))
    ):
        return
    say(look, b',"key":[')
    say_bytes(look, <PyObject*>(<Key>key).text)
    say(
        look, b",%lld,%lld,%d]", <long long>(<Key>key).number,
        <long long>(<StageIterator>iterator).key_item, <int>(<StageIterator>iterator).key_counts,
    )


cdef bint append(Look* look, char* path) noexcept nogil:
    """A full file takes the place of the one before it, and then this is True."""
    cdef struct_stat status
    cdef char older[MOST_PATH_BYTES + 8]
    cdef int fd = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0o600)
    if fd < 0:
        return False
    cdef bint is_full = (
        write(fd, look.text, look.size) > 0 and not fstat(fd, &status)
        and status.st_size > FULL_FILE_BYTES
    )
    close(fd)
    snprintf(older, sizeof(older), b"%s.old", path)
    return is_full and not rename(path, older)
