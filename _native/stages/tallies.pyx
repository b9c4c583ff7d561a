"""A stage's tallies, in the journal that this thread writes."""

from cpython.object cimport PyObject
from libc.stdint cimport int64_t

from _native.system.changes cimport idle
from _native.journal.writer cimport Journal, Site
from _native.journal.tally_rows cimport create, find, length, store
from _native.recording.recorder cimport Thread, this_thread
from _native.stages.stage cimport Stage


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


def add(Stage stage not None, str name not None, numbers, str note not None=""):
    """The same, adding to what is there. The first call also fixes the `note`."""
    cdef list given = list(numbers)
    cdef Journal journal = journal_for(stage)
    if journal is not None:
        if find(journal, stage.site.totals.site, name) == NULL:
            create(journal, stage.site.totals.site, name, note, len(given))
        store(journal, stage.site.totals.site, name, given, True)
