"""The journal's writer: one process's totals, open spans and ring of finished spans.

Spans fill a block inside the mapped `.totals` file, so they survive SIGKILL. A full block is
copied to the `.spans` ring with one `pwrite`, which keeps the ring out of this process's memory.

The GIL is the lock: nothing here runs Python code or releases it. Trouble only raises the change
counter, and is reported when the recorder next asks what to record.
"""

cimport cython
from libc.errno cimport EINTR, ENOSPC, errno
from libc.stdio cimport snprintf
from libc.stdlib cimport free, realloc
from libc.string cimport memcmp, memcpy, memset
from posix.unistd cimport getpid, pwrite

from _native.system cimport clock
from _native.system.changes cimport announce
from _native.journal.layout cimport (
    BLOCK_MAGIC, COLUMN, HISTORY, INFO, KEY_MARK, KEY_NUMBER_MARK, KEYED, MEASURED, OPEN, SITE,
    SLOTS, SLOTS_PER_ENTRY, TAGS_MARK, TAIL, TALLY, THREAD_MARK, THREAD_NAMES, VERSION, WIDE,
    Column, Entry, Mark, Moments, Tally, ThreadName, is_whole, padded,
)

from _native.journal.blocks import span_ids


cdef extern from "Python.h":
    bint PyUnicode_IS_ASCII(str text)
    void* PyUnicode_DATA(str text)


MAX_NAMES = 10_000
MAX_SITES = 50_000
MAX_DEFINITION_BYTES = 32 << 20
# Together these fit the smallest block.
MAX_KEY_BYTES = 1024
MAX_TAGS_BYTES = 4096
MAX_NOTES_BYTES = 10_000
OVERFLOW_KEY = "user:(other)"

cdef enum:
    SMALLEST_BLOCK = 16384
    LARGEST_BLOCK = 65536
    MOST_HISTORY_BYTES = 1 << 20
    MOST_TALLY_BYTES = 1 << 20

cdef uint64_t serials = 0


cdef uint64_t next_serial() noexcept:
    global serials
    serials += 1
    return serials


cdef Listed journals = Listed(&journals, &journals, NULL)  # a ring of all that are alive


cdef void disown_all() noexcept:
    """In a forked child, before any finalizer can end a span in the parent's files."""
    cdef Listed* each = journals.older
    while each.journal != NULL:
        (<Journal>each.journal).arena.disown()
        if (<Journal>each.journal).spans is not None:
            (<Journal>each.journal).spans.drop()
        (<Journal>each.journal).tracing = False
        each = each.older


platform.at_fork(NULL, NULL, disown_all)


cdef bytes encoded(str text, Py_ssize_t limit):
    cdef bytes data
    if text is not None and PyUnicode_IS_ASCII(text):  # spares most keys the codec
        data = (<char*>PyUnicode_DATA(text))[:len(text)]
    else:
        data = text.encode("utf-8", "backslashreplace")
    return data if len(data) <= limit else data[:limit].decode("utf-8", "ignore").encode()


@cython.final
cdef class StepCount:
    """Steps taken from one stage. Nested profiles share it, so they number steps alike."""

    def __cinit__(self):
        self.serial = next_serial()


@cython.final
cdef class Site:
    """What spans are counted under: a stage, or the name of a user span."""

    def __cinit__(self, str key not None, bytes definition not None=b"", bint is_stage=False):
        self.key, self.definition, self.is_stage = key, definition, is_stage


@cython.final
@cython.freelist(8)
cdef class Key:
    """A sample's key. Text and number stay apart so that numbering lines costs no formatting."""

    cdef bytes spelled(self):
        if self.number < 0:
            return self.text
        cdef char digits[24]  # str() would run a pending signal's handler
        return self.text + digits[:snprintf(digits, sizeof(digits), "%lld", <long long>self.number)]

    def __str__(self):
        return self.spelled().decode()

    def __reduce__(self):
        return str, (str(self),)


@cython.final
cdef class Author:
    """The thread that a span began on."""


@cython.final
@cython.no_gc
cdef class Journal:
    """Either file may be None. A `.totals` file with a `size` is resumed."""

    def __cinit__(
        self, Descriptor totals, Descriptor spans, *, bint tracing, int64_t max_bytes,
        bytes info not None, int64_t first_id, dict steps not None, int64_t size=0,
    ):
        self.spans = spans
        self.arena = Arena(totals)
        self.tallies, self.room_for_tallies = {}, min(max_bytes // 8, <int64_t>MOST_TALLY_BYTES)
        self.history = History(self.arena, min(max_bytes // 8, <int64_t>MOST_HISTORY_BYTES))
        self.serial = next_serial()
        self.tracing, self.max_bytes, self.steps = tracing, max_bytes, steps
        self.sites, self.last_flags = {}, -1
        if size:
            self.resume(size)
        else:
            self.create(info, first_id)
        self.header.pid = getpid()
        self.listed = Listed(&journals, journals.older, <PyObject*>self)
        journals.older.newer = &self.listed
        journals.older = &self.listed

    def __dealloc__(self):
        if self.listed.journal != NULL:
            self.listed.newer.older, self.listed.older.newer = self.listed.older, self.listed.newer
        free(self.free_slots)

    cdef int create(self, bytes info, int64_t first_id) except -1:
        cdef int64_t block_size = LARGEST_BLOCK if self.tracing else 64
        while block_size > SMALLEST_BLOCK and block_size * 16 > self.max_bytes:
            block_size //= 2
        if not self.arena.extend(block_size + len(info) + 12000):
            raise MemoryError()
        self.header = self.arena.header
        self.header.version = VERSION
        self.header.block_size = block_size
        self.header.first_id = self.header.last_id = first_id
        self.header.rank = -1

        cdef Entry* entry = self.arena.reserve(len(info))
        memcpy(entry + 1, <char*>info, len(info))
        entry.kind = INFO
        entry = self.arena.reserve(block_size)
        self.block = <Block*>(entry + 1)
        self.block[0] = Block(BLOCK_MAGIC, first_id, 0)
        self.cursor = <char*>(self.block + 1)
        self.limit = <char*>self.block + block_size
        entry.kind = TAIL
        self.add_slots()
        memcpy(self.header.magic, b"PIPESPAN", 8)
        return 0

    cdef int resume(self, int64_t size) except -1:
        """Carry on where a finished writer stopped, so short-lived workers share a few files."""
        cdef int64_t offset = padded(sizeof(Header), 16)
        cdef Entry* entry
        cdef Totals* totals
        cdef Tally* tally
        if size < offset or size % 16:
            raise ValueError("the journal is cut off")
        self.arena.adopt(size)
        self.header = self.arena.header
        if memcmp(self.header.magic, b"PIPESPAN", 8) or self.header.version != VERSION:
            raise ValueError("not a journal of this version")
        if self.header.size != size:
            raise ValueError("the journal is cut off")
        cdef int i
        slots = []
        while offset + <int64_t>sizeof(Entry) <= size:
            entry = <Entry*>(<char*>self.header + offset)
            if entry.kind == 0:
                break
            if not 0 <= entry.size <= size - offset - <int64_t>sizeof(Entry):
                raise ValueError("the journal is damaged")
            if entry.kind == TAIL and entry.size == self.header.block_size:
                self.block = <Block*>(entry + 1)
            elif entry.kind == SLOTS and entry.size == SLOTS_PER_ENTRY * sizeof(Slot):
                for i in range(<int>SLOTS_PER_ENTRY):
                    slots.append(<size_t>(<Slot*>(entry + 1) + i))
            elif entry.kind == SITE:
                totals = <Totals*>(entry + 1)
                if not 0 <= totals.key_size <= entry.size - <int64_t>sizeof(Totals):
                    raise ValueError("the journal is damaged")
                self.sites[(<char*>(totals + 1))[:totals.key_size].decode()] = <size_t>totals
                self.name_count += entry.size == <int64_t>sizeof(Totals) + totals.key_size
                self.definition_bytes += entry.size - sizeof(Totals)
                if entry.size > <int64_t>sizeof(Totals) + totals.key_size:
                    self.history.track(totals)
            elif entry.kind == HISTORY and entry.size == sizeof(Moments):
                self.history.adopt(<Moments*>(entry + 1))
            elif entry.kind == COLUMN and entry.size == sizeof(Column):
                self.history.adopt_column(<Column*>(entry + 1))
            elif entry.kind == TALLY:
                tally = <Tally*>(entry + 1)
                if not is_whole(tally, entry.size):
                    raise ValueError("the journal is damaged")
                name = (<char*>(tally + 1) + 8 * tally.count)[:tally.name_size]
                self.tallies[tally.site, name] = <size_t>tally
                self.room_for_tallies -= entry.size
            offset += sizeof(Entry) + padded(entry.size, 16)
        if self.block == NULL or self.tracing and self.header.block_size < SMALLEST_BLOCK:
            raise ValueError("the journal is damaged")
        self.cursor = <char*>(self.block + 1) + (self.block.fill & 0xFFFF) * 8
        self.limit = <char*>self.block + self.header.block_size
        if self.cursor > self.limit:
            raise ValueError("the journal is damaged")
        # A writer killed while adding an entry leaves part of it behind.
        memset(<char*>self.header + offset, 0, size - offset)
        self.arena.used = offset

        self.free_slots = <Slot**>realloc(NULL, (len(slots) + 1) * sizeof(Slot*))
        if self.free_slots == NULL:
            raise MemoryError()
        for address in slots:
            self.free_slots[self.free_count] = <Slot*><size_t>address
            self.free_count += 1
        self.slot_count = self.free_count
        cdef Author author = Author()
        author.pid, author.name = self.header.pid, b""
        self.close_abandoned(author)
        return 0

    cdef int close_abandoned(self, Author author) except -1:
        """Keep the spans that the last writer died in, as records with the outcome `open`."""
        cdef Wide span
        cdef Slot* slot
        memset(&span, 0, sizeof(span))
        span.flags, span.step = OPEN, -1
        stored = None
        for i in range(self.free_count):
            slot = self.free_slots[i]
            if slot.id and stored is None:
                stored = span_ids((<char*>self.block)[:self.header.block_size])
            if slot.id and self.tracing and slot.id not in stored:
                span.id, span.parent, span.start = slot.id, slot.parent, slot.start
                span.site, span.item = slot.site, slot.item
                author.tid, self.author = slot.tid, None
                self.write(&span, author, None, None, None)
            slot.id = 0
        return 0

    cdef int bind(self, Site site) except -1:
        cdef str key = site.key
        cdef bytes definition = site.definition
        if key not in self.sites and (
            len(self.sites) >= MAX_SITES
            or self.definition_bytes >= MAX_DEFINITION_BYTES
            or (not definition and self.name_count >= MAX_NAMES)
        ):
            key, definition = OVERFLOW_KEY, b""
            if not self.overflowed:
                self.overflowed = True
                announce()
        steps = self.steps.setdefault(key, StepCount()) if site.is_stage else None
        address = self.sites.get(key)
        if address is None:
            address = <size_t>self.add_site(key, definition)
        site.totals = <Totals*><size_t>address
        site.steps, site.countdown = steps, 0
        site.bound_to, site.bound_at = self.serial, clock.now()
        return 0

    cdef Totals* add_site(self, str key, bytes definition) except NULL:
        cdef bytes text = key.encode()
        cdef int error = self.arena.error
        cdef Entry* entry = self.arena.reserve(sizeof(Totals) + len(text) + len(definition))
        cdef Totals* totals = <Totals*>(entry + 1)
        totals.site, totals.caller, totals.key_size = len(self.sites), -1, len(text)
        memcpy(totals + 1, <char*>text, len(text))
        memcpy(<char*>(totals + 1) + len(text), <char*>definition, len(definition))
        platform.publish(&entry.kind, SITE)
        self.sites[key] = <size_t>totals
        self.name_count += not definition
        self.definition_bytes += len(text) + len(definition)
        if definition:
            self.history.track(totals)
        if self.arena.error != error:
            announce()
        return totals

    cdef int64_t number_of(self, Totals* totals) noexcept:
        """The number here of a site whose totals may be another journal's; -1 for none."""
        address = self.sites.get((<char*>(totals + 1))[:totals.key_size].decode())
        return -1 if address is None else (<Totals*><size_t>address).site

    cdef int add_slots(self) except -1:
        cdef size_t size = (self.slot_count + SLOTS_PER_ENTRY) * sizeof(Slot*)
        cdef int i
        cdef Slot** slots = <Slot**>realloc(self.free_slots, size)
        if slots == NULL:
            raise MemoryError()
        self.free_slots = slots
        cdef Entry* entry = self.arena.reserve(SLOTS_PER_ENTRY * sizeof(Slot))
        for i in range(<int>SLOTS_PER_ENTRY):
            slots[self.free_count + i] = <Slot*>(entry + 1) + i
        self.free_count += SLOTS_PER_ENTRY
        self.slot_count += SLOTS_PER_ENTRY
        platform.publish(&entry.kind, SLOTS)
        return 0

    cdef void name_thread(self, Author author) noexcept:
        """Slots hold only a thread's id; the latest threads' names are kept for them here."""
        cdef ThreadName* entry = NULL
        for i in range(<int>THREAD_NAMES):
            if self.header.threads[i].tid == author.tid:
                entry = &self.header.threads[i]
        if entry == NULL:
            entry = &self.header.threads[<uint64_t>self.header.threads_named % THREAD_NAMES]
            self.header.threads_named += 1
        memset(entry, 0, sizeof(ThreadName))
        memcpy(entry.name, <char*>author.name, min(<size_t>len(author.name), sizeof(entry.name)))
        entry.tid = author.tid

    cdef bint store(self, int64_t position) noexcept:
        cdef int64_t size = self.header.block_size, done = 0, written
        cdef int fd = self.spans.get()
        while done < size:
            written = pwrite(fd, <char*>self.block + done, size - done, position * size + done)
            if written > 0:
                done += written
            elif written == 0 or errno != EINTR:
                if not self.spans_error:
                    self.spans_error = errno if written else ENOSPC
                    announce()
                return False
        self.header.ring_position = position + 1
        return True

    cdef void flush(self) noexcept:
        cdef Header* header = self.header
        cdef int64_t position = header.ring_position
        cdef int64_t for_totals = self.arena.size + self.history.room
        if self.spans is not None:
            if header.ring_blocks == 0 and position > 0:
                if (position + 1) * header.block_size + for_totals > self.max_bytes:
                    header.ring_blocks = position
            if header.ring_blocks and position >= header.ring_blocks:
                position = 0
            if not self.store(position) and header.ring_blocks == 0 and position > 0:
                # The disk is full: the ring is as large as it will get.
                header.ring_blocks = position
                self.store(0)
        platform.publish(&self.block.fill, ((self.block.fill >> 32) + 1) << 32)
        self.block.base_id = header.last_id
        self.cursor = <char*>(self.block + 1)
        self.author = self.tags = self.key_text = None
        self.last_flags = -1

    cdef void mark(self, int kind, bytes text, int64_t pid, int64_t number) noexcept:
        cdef Py_ssize_t size = 0 if text is None else len(text)
        (<Mark*>self.cursor)[0] = Mark(kind, 0, size, pid, number)
        if size:
            memcpy(self.cursor + sizeof(Mark), <char*>text, size)
        advance(self, sizeof(Mark) + padded(size, 8), 0)

    cdef void write(self, Wide* span, Author author, bytes tags, Key key, bytes notes) noexcept:
        """Store any span, after the marks that it needs."""
        cdef Py_ssize_t notes_size = 0 if notes is None else len(notes)
        cdef Py_ssize_t room = sizeof(Wide) + 3 * sizeof(Mark) + 32 + notes_size + len(author.name)
        room += (0 if tags is None else len(tags)) + (0 if key is None else len(key.text))
        if self.cursor + room > self.limit:
            self.flush()
            if self.cursor + room > self.limit:
                return
        if author is not self.author:
            self.mark(THREAD_MARK, author.name, author.pid, author.tid)
            self.author, self.tags = author, None  # a thread mark also clears the tags
        if tags is not self.tags:
            self.mark(TAGS_MARK, tags, 0, 0)
            self.tags = tags
        if key is not None:
            span.flags |= KEYED
            if key.text is not self.key_text:
                self.mark(KEY_MARK, key.text, 0, key.number)
            elif key.number != self.key_number:
                self.mark(KEY_NUMBER_MARK, None, 0, key.number)
            self.key_text, self.key_number = key.text, key.number

        if notes_size == 0 and span.flags < MEASURED and write_short(
            self, span.site, span.id, span.parent, span.start, span.duration, span.self_ns,
            span.item, span.step, span.flags,
        ):
            return
        span.kind, span.unused, span.size, self.last_flags = WIDE, 0, notes_size, -1
        memcpy(self.cursor, span, sizeof(Wide))
        if notes_size:
            memcpy(self.cursor + sizeof(Wide), <char*>notes, notes_size)
        advance(self, sizeof(Wide) + padded(notes_size, 8), 1)

    def set_rank(self, int64_t rank):
        self.header.rank = rank

    def snapshot(self):
        """The `.totals` file as it would be on a disk with room, at one instant."""
        return self.arena.copy()

    @property
    def error(self):
        """The errno of the first failed write, or 0."""
        return self.arena.error or self.spans_error
