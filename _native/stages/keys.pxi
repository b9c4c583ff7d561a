# A sample's key: making it, and handing it from a stage to its consumer.
# Part of stage.pyx, so that the hot path can inline it.

from cpython.long cimport PyLong_AsLongLongAndOverflow

from _native.system.errors cimport pass_on_interrupt
from _native.recording.recorder cimport call_hook, record_numbered, storable

from _native.journal.writer import MAX_KEY_BYTES


cdef Key make_key(value):
    cdef Key key = Key.__new__(Key)
    cdef int too_large = 0
    key.text = b""
    key.number = PyLong_AsLongLongAndOverflow(value, &too_large) if type(value) is int else -1
    if key.number < 0:
        # Python refuses to write a huge number in decimal.
        text = hex(value) if too_large and value.bit_length() > 2000 else str(value)
        key.text, key.number = storable(text, MAX_KEY_BYTES), -1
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
        pass_on_interrupt(error)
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


cdef void record_keyed(
    StageIterator iterator, Thread thread, Journal journal, Frame* frame, int64_t duration,
    bytes tags,
) noexcept:
    cdef Key key = own_key(iterator, thread)
    hand_key_on(iterator, thread, key)
    if not covers_one_sample(iterator) or key is None:
        record(thread, journal, frame, duration, tags)
    elif not record_numbered(thread, journal, frame, duration, tags, key):
        record_any(
            journal, frame, duration, thread.step, thread.root_flags | OK, thread.author, tags,
            key, None,
        )
