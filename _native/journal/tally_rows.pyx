"""Named rows of numbers in a journal, changed in place: for what only some stages have."""

from libc.string cimport memcpy

from _native.system cimport platform
from _native.system.changes cimport announce
from _native.journal.writer cimport encoded
from _native.journal.layout cimport TALLY, Entry, Tally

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


def add_to_process(Journal journal not None, str name not None, numbers):
    """Add to a tally that belongs to no stage."""
    store(journal, -1, name, list(numbers), True)


def put_in_process(Journal journal not None, str name not None, numbers):
    """The same, replacing what is there."""
    store(journal, -1, name, list(numbers), False)


cdef int store(Journal journal, int64_t site, str name, list numbers, bint add) except -1:
    cdef int64_t* values = find(journal, site, name)
    cdef int64_t number
    if values == NULL:
        values = create(journal, site, name, "", len(numbers))
    for i in range(0 if values == NULL else min(length(values), len(numbers))):
        number = numbers[i]
        values[i] = values[i] + number if add else number
    return 0
