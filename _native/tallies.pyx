"""Named rows of numbers in a journal, changed in place: for what only some stages have."""

from cpython.object cimport PyObject
from libc.string cimport memcpy

from _native cimport platform
from _native.changes cimport announce, idle
from _native.journal cimport Site, encoded
from _native.layout cimport TALLY, Entry, Tally
from _native.recorder cimport Thread, this_thread
from _native.stage cimport Stage

cdef enum:
    LONGEST_TEXT = 4096


cdef int64_t* find(Journal journal, int64_t site, str name) noexcept:
    address = journal.tallies.get((site, encoded(name, LONGEST_TEXT)))
    return NULL if address is None else <int64_t*>(<Tally*><size_t>address + 1)


cdef int64_t length(int64_t* values) noexcept:
    return (<Tally*>values - 1).count


cdef int64_t* create(Journal journal, int64_t site, str name, str note, int count) except? NULL:
    """NULL once the journal has no more room for tallies."""
    cdef bytes key = encoded(name, LONGEST_TEXT), text = encoded(note, LONGEST_TEXT)
    cdef int64_t size = sizeof(Tally) + count * sizeof(int64_t) + len(key) + len(text)
    cdef int error = journal.arena.error
    if size > journal.room_for_tallies:
        return NULL
    cdef Entry* entry = journal.arena.reserve(size)
    cdef Tally* tally = <Tally*>(entry + 1)
    cdef int64_t* values = <int64_t*>(tally + 1)
    tally[0] = Tally(site, count, len(key))
    memcpy(values + count, <char*>key, len(key))
    memcpy(<char*>(values + count) + len(key), <char*>text, len(text))
    platform.publish(&entry.kind, TALLY)
    journal.room_for_tallies -= size
    journal.tallies[site, key] = <size_t>tally
    if journal.arena.error != error:
        announce()
    return values


cdef Journal journal_for(Stage stage):
    cdef PyObject* found = NULL if idle() else this_thread()
    if found == NULL or not (<Thread>found).prepare():
        return None
    cdef Site site = stage.get_site()
    (<Thread>found).make_room(site)
    cdef Journal journal = (<Thread>found).journal
    return journal if journal is not None and site.bound_to == journal.serial else None


def get(Stage stage not None, str name not None):
    """What this process, or an earlier worker in its place, has put there. Empty if nothing."""
    cdef Journal journal = journal_for(stage)
    cdef int64_t* values = NULL if journal is None else find(journal, stage.site.totals.site, name)
    return [] if values == NULL else [values[i] for i in range(length(values))]


def put(Stage stage not None, str name not None, numbers):
    """Store `numbers`, if this thread records. The first call fixes how many there are."""
    cdef list given = list(numbers)
    cdef Journal journal = journal_for(stage)
    if journal is not None:
        store(journal, stage.site.totals.site, name, given, False)


def add_to_process(Journal journal not None, str name not None, numbers):
    """Add to a tally that belongs to no stage."""
    store(journal, -1, name, list(numbers), True)


cdef int store(Journal journal, int64_t site, str name, list numbers, bint add) except -1:
    cdef int64_t* values = find(journal, site, name)
    cdef int64_t number
    if values == NULL:
        values = create(journal, site, name, "", len(numbers))
    for i in range(0 if values == NULL else min(length(values), len(numbers))):
        number = numbers[i]
        values[i] = values[i] + number if add else number
    return 0
