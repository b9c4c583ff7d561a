cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint64_t

from _native.system cimport platform
from _native.journal.arena cimport Arena
from _native.system.descriptors cimport Descriptor
from _native.journal.history cimport History
from _native.journal.layout cimport (
    BACKGROUND, NARROW, TINY, Block, Header, Narrow, Slot, Tiny, Totals, Wide,
)


cdef enum:
    MAX_SLOTS = 8192


cdef struct Listed:
    Listed* newer
    Listed* older
    PyObject* journal


@cython.final
cdef class StepCount:
    cdef uint64_t serial
    cdef int64_t value


@cython.final
cdef class Site:
    cdef readonly str key
    cdef bytes definition
    cdef bint is_stage
    # Valid for the journal whose serial is `bound_to`:
    cdef uint64_t bound_to
    cdef Totals* totals
    cdef StepCount steps
    cdef int64_t bound_at
    cdef int64_t countdown  # calls until one may have its lines timed
    cdef int64_t credit_needed  # for that, after a sample that ran out of it


@cython.final
cdef class Key:
    cdef bytes text
    cdef int64_t number

    cdef bytes spelled(self)


@cython.final
cdef class Author:
    cdef int64_t pid
    cdef int64_t tid
    cdef bytes name


@cython.final
@cython.no_gc
cdef class Journal:
    cdef Header* header
    cdef Block* block
    cdef char* cursor
    cdef char* limit
    cdef readonly bint tracing
    cdef uint64_t serial
    # The span that was written last, for a Tiny record to follow; no flags match -1:
    cdef int64_t last_end
    cdef int64_t last_step
    cdef int last_flags
    # What the marks in the tail block say:
    cdef Author author
    cdef bytes tags
    cdef bytes key_text
    cdef int64_t key_number

    cdef Slot** free_slots
    cdef int free_count
    cdef int slot_count
    cdef Slot spare_slot

    cdef Listed listed
    cdef Arena arena
    cdef History history
    cdef readonly Descriptor spans
    cdef public bint samples_lines
    cdef dict tallies
    cdef int64_t room_for_tallies
    cdef int spans_error
    cdef int64_t max_bytes
    cdef dict sites
    cdef dict steps
    cdef int64_t name_count
    cdef int64_t definition_bytes
    cdef readonly bint overflowed
    cdef object __weakref__

    cdef int create(self, bytes info, int64_t first_id) except -1
    cdef int resume(self, int64_t size) except -1
    cdef int close_abandoned(self, Author author) except -1
    cdef int bind(self, Site site) except -1
    cdef Totals* add_site(self, str key, bytes definition) except NULL
    cdef int64_t number_of(self, Totals* totals) noexcept
    cdef int add_slots(self) except -1
    cdef void name_thread(self, Author author) noexcept
    cdef void flush(self) noexcept
    cdef bint store(self, int64_t position) noexcept
    cdef void mark(self, int kind, bytes text, int64_t pid, int64_t number) noexcept
    cdef void write(self, Wide* span, Author author, bytes tags, Key key, bytes notes) noexcept


cdef bytes encoded(str text, Py_ssize_t limit)


cdef inline void advance(Journal journal, int64_t size, int64_t spans) noexcept:
    journal.cursor += size
    platform.publish(&journal.block.fill, journal.block.fill + (spans << 16) + (size >> 3))


cdef inline bint write_short(
    Journal journal, int64_t site, int64_t id, int64_t parent, int64_t start, int64_t duration,
    int64_t self_ns, int64_t item, int64_t step, int flags,
) noexcept:
    """Store a span in 16 or 32 bytes, or return False if a value does not fit.

    Spans can only come fast if they are brief, so the smallest record is for those.
    """
    cdef int64_t offset = id - journal.block.base_id
    cdef int64_t back = id - parent if parent else 0
    cdef int64_t since = start + duration - journal.last_end, steps = step - journal.last_step
    cdef int64_t stored_step = id - step if flags & BACKGROUND else step + 1
    item += 1
    if platform.likely(not (
        <uint64_t>(since | duration | (offset + 32768)) >> 16 | <uint64_t>item >> 32
        | <uint64_t>back >> 8 | <uint64_t>steps >> 1 | (flags ^ journal.last_flags)
    )):
        (<Tiny*>journal.cursor)[0] = Tiny(
            TINY + steps, back, site, offset, since, duration, self_ns, item
        )
        advance(journal, sizeof(Tiny), 1)
    elif <uint64_t>(duration | item | stored_step) >> 32 | <uint64_t>(back | offset + 32768) >> 16:
        return False
    else:
        (<Narrow*>journal.cursor)[0] = Narrow(
            NARROW, flags, site, offset, back, start, duration, self_ns, item, stored_step
        )
        advance(journal, sizeof(Narrow), 1)
        journal.last_flags = flags
    journal.last_end, journal.last_step = start + duration, step
    return True


cdef inline Slot* take_slot(Journal journal) noexcept:
    if platform.unlikely(journal.free_count == 0):
        return &journal.spare_slot
    journal.free_count -= 1
    return journal.free_slots[journal.free_count]


cdef inline void free_slot(Journal journal, Slot* slot) noexcept:
    slot.id = 0
    if platform.likely(slot != &journal.spare_slot):
        journal.free_slots[journal.free_count] = slot
        journal.free_count += 1
