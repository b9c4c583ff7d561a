"""Turns blocks of records into columns. Their bytes may be hostile, so every size is checked."""

cimport cython
from cpython.bytearray cimport PyByteArray_AS_STRING
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.stdlib cimport free, qsort, realloc
from libc.string cimport memcpy, memset

from _native.journal.layout cimport (
    ASYNC, BACKGROUND, BLOCK_MAGIC, DETACHED, KEY_MARK, KEY_NUMBER_MARK, KEYED, LINKED, MEASURED,
    MEMORY, NARROW, OPEN, OUTCOME_BITS, QUEUED, TAGS_MARK, THREAD_MARK, TICKETED, TINY,
    TINY_NEXT_STEP, WIDE, Block, Mark, Narrow, Tiny, Wide, padded,
)

HEADER_SIZE = sizeof(Block)


def describe(bytes data not None):
    """`(serial, spans)` of the block that `data` starts with; None if it is no block."""
    cdef Block block
    if len(data) < <Py_ssize_t>sizeof(Block):
        return None
    memcpy(&block, <char*>data, sizeof(Block))
    return (block.fill >> 32, block.fill >> 16 & 0xFFFF) if block.magic == BLOCK_MAGIC else None


cdef struct Cursor:
    const char* at
    const char* end
    int64_t base_id
    Mark mark
    Wide span
    const char* text
    bint follows_short


cdef int open_cursor(Cursor* cursor, bytes data) except -1:
    cdef Block block
    if describe(data) is None:
        raise ValueError("a block has no header")
    memcpy(&block, <char*>data, sizeof(Block))
    if (block.fill & 0xFFFF) * 8 > min(len(data), 65536) - <int64_t>sizeof(Block):
        raise ValueError("a block is cut off")
    cursor.at, cursor.follows_short = <char*>data + sizeof(Block), False
    cursor.end, cursor.base_id = cursor.at + (block.fill & 0xFFFF) * 8, block.base_id
    return 0


cdef inline int read_record(Cursor* cursor) except -1:
    """Fill `cursor.span` and return WIDE, or fill `cursor.mark` and return its kind."""
    cdef int kind = <uint8_t>cursor.at[0]
    cdef int64_t left = cursor.end - cursor.at, fixed, size
    cdef Narrow narrow
    cdef Tiny tiny
    cdef Wide* span = &cursor.span
    if kind in (TINY, TINY_NEXT_STEP) and left >= <int64_t>sizeof(Tiny) and cursor.follows_short:
        memcpy(&tiny, cursor.at, sizeof(Tiny))
        cursor.at += sizeof(Tiny)
        span.site, span.id = tiny.site, <uint64_t>cursor.base_id + tiny.id
        span.parent = <uint64_t>span.id - tiny.parent if tiny.parent else 0
        span.start = <uint64_t>span.start + span.duration + tiny.end - tiny.duration
        span.duration, span.self_ns, span.item = tiny.duration, tiny.self_ns, <int64_t>tiny.item - 1
        span.step = <uint64_t>span.step + (kind - TINY)
        return WIDE
    if kind == NARROW and left >= <int64_t>sizeof(Narrow):
        memcpy(&narrow, cursor.at, sizeof(Narrow))
        cursor.at += sizeof(Narrow)
        cursor.follows_short = True
        span.size, span.flags, span.site = 0, narrow.flags & (MEASURED - 1), narrow.site
        span.id = <uint64_t>cursor.base_id + narrow.id
        span.parent = <uint64_t>span.id - narrow.parent if narrow.parent else 0
        span.start, span.duration, span.self_ns = narrow.start, narrow.duration, narrow.self_ns
        span.item, span.step = <int64_t>narrow.item - 1, <int64_t>narrow.step - 1
        if span.flags & BACKGROUND:
            span.step = <uint64_t>span.id - narrow.step
        return WIDE
    if kind == WIDE and left >= <int64_t>sizeof(Wide):
        memcpy(span, cursor.at, sizeof(Wide))
        fixed, size, cursor.follows_short = sizeof(Wide), span.size, False
    elif THREAD_MARK <= kind <= KEY_NUMBER_MARK and left >= <int64_t>sizeof(Mark):
        memcpy(&cursor.mark, cursor.at, sizeof(Mark))
        fixed, size = sizeof(Mark), cursor.mark.size
    else:
        raise ValueError("a block has a record of no known kind")
    if fixed + padded(size, 8) > left:
        raise ValueError("a record is longer than its block")
    cursor.text = cursor.at + fixed
    cursor.at += fixed + padded(size, 8)
    return kind


def last_time(bytes data not None):
    """When the block's last span ended; 0 if it has none."""
    cdef Cursor cursor
    cdef int64_t last = 0
    open_cursor(&cursor, data)
    while cursor.at < cursor.end:
        if read_record(&cursor) == WIDE:
            last = max(last, <int64_t>(<uint64_t>cursor.span.start + cursor.span.duration))
    return last


def span_ids(bytes data not None):
    """A writer stores a span and then frees its slot, so one that died may show it in both."""
    cdef Cursor cursor
    ids = set()
    open_cursor(&cursor, data)
    while cursor.at < cursor.end:
        if read_record(&cursor) == WIDE:
            ids.add(cursor.span.id)
    return ids


cdef struct Pair:
    int64_t key
    int64_t value


cdef int by_key(const void* left, const void* right) noexcept nogil:
    return ((<Pair*>left).key > (<Pair*>right).key) - ((<Pair*>left).key < (<Pair*>right).key)


@cython.final
cdef class Table:
    """A sorted map of integers, at 16 bytes an entry."""

    cdef Pair* pairs
    cdef Py_ssize_t count, capacity
    cdef bint unsorted

    def __dealloc__(self):
        free(self.pairs)

    cdef int add(self, int64_t key, int64_t value) except -1:
        cdef Pair* pairs
        if self.count == self.capacity:
            pairs = <Pair*>realloc(self.pairs, (2 * self.capacity + 64) * sizeof(Pair))
            if pairs == NULL:
                raise MemoryError()
            self.pairs, self.capacity = pairs, 2 * self.capacity + 64
        self.unsorted |= self.count and key < self.pairs[self.count - 1].key
        self.pairs[self.count] = Pair(key, value)
        self.count += 1
        return 0

    cdef Pair* floor(self, int64_t key) noexcept:
        """The entry with the greatest key up to `key`."""
        cdef Py_ssize_t low = 0, high = self.count, middle
        if self.unsorted:
            qsort(self.pairs, self.count, sizeof(Pair), by_key)
            self.unsorted = False
        while low < high:
            middle = (low + high) // 2
            if self.pairs[middle].key <= key:
                low = middle + 1
            else:
                high = middle
        return &self.pairs[low - 1] if low else NULL

    cdef int64_t get(self, int64_t key, int64_t default) noexcept:
        cdef Pair* pair = self.floor(key)
        return pair.value if pair != NULL and pair.key == key else default


@cython.final
cdef class Links:
    """What a profile's spans know of each other: which ids exist, and who took whose item."""

    cdef Table ranges  # first id -> last id of each journal
    cdef Table tickets  # ticket -> span id
    cdef Table by_id, by_ticket  # producer -> step, or -2 - the consumer's own outermost span

    def __cinit__(self):
        self.ranges, self.tickets, self.by_id, self.by_ticket = Table(), Table(), Table(), Table()

    def add_range(self, int64_t first_id, int64_t last_id):
        self.ranges.add(first_id, last_id)

    def scan(self, bytes data not None):
        cdef Cursor cursor
        cdef Wide* span = &cursor.span
        cdef int64_t step
        open_cursor(&cursor, data)
        while cursor.at < cursor.end:
            if read_record(&cursor) != WIDE:
                continue
            if span.flags & TICKETED:
                self.tickets.add(span.ticket, span.id)
            if span.flags & LINKED and span.step >= 0:
                step = <int64_t>(<uint64_t>-2 - span.step) if span.flags & BACKGROUND else span.step
                if span.link > 0:
                    self.by_id.add(span.link, step)
                else:
                    self.by_ticket.add(-<uint64_t>span.link, step)

    def finish(self):
        """Call after the last `scan`."""
        cdef int64_t id
        for i in range(self.by_ticket.count):
            id = self.tickets.get(self.by_ticket.pairs[i].key, 0)
            if id:
                self.by_id.add(id, self.by_ticket.pairs[i].value)

    cpdef int64_t step_of(self, int64_t root) noexcept:
        """The step that took what the background span `root` made; -1 if none did."""
        cdef int64_t step
        for _ in range(64):
            step = self.by_id.get(root, -1)
            if step >= -1:
                return step
            root = -2 - step
        return -1

    cdef bint knows(self, int64_t id) noexcept:
        cdef Pair* journal = self.ranges.floor(id)
        return journal != NULL and id <= journal.value


@cython.final
cdef class Column:
    """64-bit integers with Arrow's validity bitmap. It takes memory only at its first value."""

    cdef readonly bytearray values, validity
    cdef readonly Py_ssize_t count
    cdef Py_ssize_t capacity
    cdef int64_t* data
    cdef uint8_t* bits

    def __cinit__(self, Py_ssize_t capacity):
        self.capacity = capacity

    cdef int allocate(self) except -1:
        self.values, self.validity = bytearray(8 * self.capacity), bytearray(self.capacity // 8 + 1)
        self.data = <int64_t*>PyByteArray_AS_STRING(self.values)
        self.bits = <uint8_t*>PyByteArray_AS_STRING(self.validity)
        return 0

    cdef inline int put(self, Py_ssize_t row, int64_t value) except -1:
        if self.data == NULL:
            self.allocate()
        self.data[row] = value
        self.bits[row >> 3] |= 1 << (row & 7)
        self.count += 1
        return 0

    cdef int fill(self) except -1:
        """For a column with no nulls, which is written through `data`."""
        self.allocate()
        memset(self.bits, 0xFF, len(self.validity))
        self.count = self.capacity
        return 0


@cython.final
cdef class Columns:
    """Up to `capacity` spans. Text is a number in `threads`, `tag_texts`, `note_texts`..."""

    cdef readonly Py_ssize_t rows, capacity
    cdef readonly Column span_id, parent_id, site, start_ns, duration_ns, self_ns, cpu_ns, outcome
    cdef readonly Column kind, item, step, thread, tags, notes, key_text, key_number
    cdef readonly Column memory_bytes, link_id, occupancy
    cdef readonly dict threads, tag_texts, note_texts, key_texts
    cdef Links links

    def __cinit__(self, Py_ssize_t capacity, Links links not None):
        self.capacity, self.links = capacity, links
        (
            self.span_id, self.parent_id, self.site, self.start_ns, self.duration_ns, self.self_ns,
            self.cpu_ns, self.outcome, self.kind, self.item, self.step, self.thread, self.tags,
            self.notes, self.key_text, self.key_number, self.memory_bytes, self.link_id,
            self.occupancy,
        ) = [Column(capacity) for _ in range(19)]
        for column in (
            self.span_id, self.site, self.start_ns, self.duration_ns, self.outcome, self.kind,
            self.thread,
        ):
            (<Column>column).fill()
        self.threads, self.tag_texts, self.note_texts, self.key_texts = {}, {}, {}, {}

    def add(self, bytes data not None, const int64_t[::1] sites not None):
        """Decode a block. `sites` renumbers its sites."""
        cdef Cursor cursor
        cdef Mark* mark = &cursor.mark
        cdef Wide* span = &cursor.span
        cdef int64_t thread = -1, tags = -1, key_text = -1, key_number = -1
        cdef Py_ssize_t row
        cdef int kind
        open_cursor(&cursor, data)
        while cursor.at < cursor.end:
            kind = read_record(&cursor)
            if kind == WIDE:
                if thread < 0 or span.site >= sites.shape[0] or span.flags & OUTCOME_BITS > OPEN:
                    raise ValueError("a span has no known thread, stage or outcome")
                row = self.rows
                if row == self.capacity:
                    raise ValueError("a block has more spans than it says")
                self.site.data[row], self.thread.data[row] = sites[span.site], thread
                self.add_span(row, span)
                if tags >= 0:
                    self.tags.put(row, tags)
                if span.flags & KEYED and key_text >= 0:
                    self.key_text.put(row, key_text)
                    if key_number >= 0:
                        self.key_number.put(row, key_number)
                if span.size:
                    self.notes.put(row, number(self.note_texts, cursor.text[:span.size]))
                self.rows += 1
            elif kind == THREAD_MARK:
                name = cursor.text[:mark.size]
                thread, tags = number(self.threads, (mark.pid, mark.number, name)), -1
            elif kind == TAGS_MARK:
                tags = number(self.tag_texts, cursor.text[:mark.size]) if mark.size else -1
            else:
                key_number = mark.number
                if kind == KEY_MARK:
                    key_text = number(self.key_texts, cursor.text[:mark.size])

    cdef inline int add_span(self, Py_ssize_t row, Wide* span) except -1:
        cdef int64_t step = span.step, link
        self.span_id.data[row], self.start_ns.data[row] = span.id, span.start
        self.duration_ns.data[row] = span.duration
        self.outcome.data[row] = span.flags & OUTCOME_BITS
        self.kind.data[row] = 2 if span.flags & ASYNC else 1 if span.flags & DETACHED else 0
        if span.flags & OUTCOME_BITS != OPEN:
            self.self_ns.put(row, span.self_ns)
        if span.parent and self.links.knows(span.parent):
            self.parent_id.put(row, span.parent)
        if span.item >= 0:
            self.item.put(row, span.item)
        if span.flags & BACKGROUND:
            step = self.links.step_of(step)
        if step >= 0:
            self.step.put(row, step)
        if span.flags < MEASURED:
            return 0
        if span.flags & MEASURED:
            self.cpu_ns.put(row, max(0, <int64_t>(<uint64_t>span.self_ns - span.off_cpu_ns)))
        if span.flags & MEMORY:
            self.memory_bytes.put(row, span.memory_bytes)
        if span.flags & QUEUED:
            self.occupancy.put(row, span.occupancy)
        if span.flags & LINKED:
            link = span.link if span.link > 0 else self.links.tickets.get(-<uint64_t>span.link, 0)
            if link and self.links.knows(link):
                self.link_id.put(row, link)
        return 0


cdef int64_t number(dict numbers, value) except -1:
    return numbers.setdefault(value, len(numbers))
