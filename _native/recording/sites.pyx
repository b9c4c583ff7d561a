"""Where spans that have only a name are counted, and such spans that another profiler timed."""

from libc.stdint cimport int64_t

from _native.journal.writer cimport Author, Journal, encoded
from _native.journal.layout cimport OK
from _native.recording.observation cimport encode_notes
from _native.recording.recorder cimport Frame, next_id, record_any, storable

from _native.journal.writer import MAX_NAMES

user_sites = {}
cdef dict other_sites = {}


cdef Site named_site(str scope, str name):
    cdef dict cache = user_sites if scope == "user" else other_sites
    lookup = name if cache is user_sites else (scope, name)
    site = cache.get(lookup)
    if site is None:
        if len(cache) > MAX_NAMES:
            cache.clear()
        site = cache[lookup] = Site(f"{scope}:{storable(name, 1 << 20).decode()}")
    return <Site>site


def record_finished(
    Journal journal not None, str scope, str name, int64_t start, int64_t duration,
    int64_t self_ns, *, int64_t parent=0, int64_t tid=0, str thread_name="", int64_t step=-1,
    dict notes=None,
):
    """Add a span that another profiler timed, and return its id."""
    cdef bytes text = encode_notes(notes, None)
    cdef Site site = named_site(scope, name)
    cdef Author author = Author()
    cdef Frame frame
    author.pid, author.tid, author.name = journal.header.pid, tid, encoded(thread_name, 200)
    if journal.author is not None and journal.author.tid == tid:
        author = journal.author
    journal.bind(site)
    frame.id, frame.parent, frame.start = next_id(journal), parent, start
    frame.children_ns, frame.item, frame.flags = max(0, duration - self_ns), -1, 0
    frame.totals, frame.slot = site.totals, &journal.spare_slot
    frame.totals.sums.device_ns += <int64_t>(notes or {}).get("device_ns", 0)
    record_any(journal, &frame, max(0, duration), step, OK, author, None, None, text)
    return frame.id
