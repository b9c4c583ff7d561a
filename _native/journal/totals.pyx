"""Reads a `.totals` file. Its bytes may be cut off or hostile, so every size is checked."""

from cpython.array cimport array, clone
from libc.stdint cimport int64_t
from libc.string cimport memcmp, memcpy, memset

from _native.journal.layout cimport (
    BACKGROUND, BLOCK_MAGIC, BUCKETS, COLUMN, COUNTERS_IN_HISTORY, COUNTERS_IN_VERSION_1, HISTORY,
    INFO, MOMENTS, OPEN, PADDING, SITE, SLOTS, SLOWEST, SLOWEST_KEY_BYTES, TAIL, TALLY, THREAD_MARK,
    THREAD_NAMES, VERSION, WIDE,
    Block, Column, Counters, Entry, Header, Mark, Moments, Slot, Slow, Tally, ThreadName, Totals,
    Wide, is_whole, padded,
)

cdef Counters zero
memset(&zero, 0, sizeof(zero))

JOURNAL_VERSION = VERSION
HISTOGRAM_BUCKETS = BUCKETS
COUNTERS = tuple(<dict>zero)
HISTORY_COUNTERS = COUNTERS[:COUNTERS_IN_HISTORY]


def bucket_bounds(int index):
    """The nanoseconds that a histogram bucket covers: from, and up to."""
    cdef int shift = max(index // 4 - 1, 0)
    cdef int64_t first = index - 4 * shift
    return first << shift, (first + 1) << shift


def parse(bytes data not None):
    """The file's contents as plain values. Raises ValueError, saying what is wrong."""
    cdef char* start = data
    cdef int64_t offset = padded(sizeof(Header), 16), size = len(data)
    cdef Header header
    cdef Entry entry
    cdef Slot slot
    cdef Moments moments
    cdef Column column
    cdef ThreadName* thread
    cdef int i
    if size < 16 or memcmp(start, b"PIPESPAN", 8):
        raise ValueError("it is not a pipespan journal")
    memcpy(&header, start, min(size, <int64_t>sizeof(Header)))
    if header.version > VERSION:
        raise ValueError(
            f"its format version {header.version} is newer than {VERSION}; upgrade pipespan"
        )
    if size < offset or size < header.size:
        raise ValueError("it is cut off")

    infos, sites, slots, tail, names, columns, tallies = [], [], [], None, {}, [], []
    memset(&moments, 0, sizeof(moments))
    while offset + <int64_t>sizeof(Entry) <= size:
        memcpy(&entry, start + offset, sizeof(Entry))
        offset += sizeof(Entry)
        if entry.kind == 0:
            break
        if not (PADDING <= entry.kind <= TALLY and 0 <= entry.size <= size - offset):
            raise ValueError(f"it is damaged at byte {offset}")
        if entry.kind == INFO:
            infos.append(data[offset:offset + entry.size])
        elif entry.kind == TAIL:
            tail = data[offset:offset + entry.size]
        elif entry.kind == SITE:
            sites.append(parse_site(start + offset, entry.size, header.version))
        elif entry.kind == HISTORY and entry.size == sizeof(Moments):
            memcpy(&moments, start + offset, sizeof(Moments))
        elif entry.kind == COLUMN and entry.size == sizeof(Column):
            memcpy(&column, start + offset, sizeof(Column))
            if 0 <= column.site < len(sites) and 0 <= column.counter < COUNTERS_IN_HISTORY:
                columns.append((column.site, COUNTERS[column.counter], column.values))
        elif entry.kind == TALLY:
            tallies.append(parse_tally(start + offset, entry.size))
        elif entry.kind == SLOTS:
            for i in range(entry.size // <int64_t>sizeof(Slot)):
                memcpy(&slot, start + offset + i * sizeof(Slot), sizeof(Slot))
                if slot.id:
                    slots.append(slot)
        offset += padded(entry.size, 16)
    if not infos or tail is None or len(tail) != header.block_size or len(tail) < 64:
        raise ValueError("it is damaged: its first entries are missing")
    for i in range(<int>THREAD_NAMES):
        thread = &header.threads[i]
        names[thread.tid] = thread.name[:sizeof(thread.name)].rstrip(b"\0")
    return {
        "block_size": header.block_size, "first_id": header.first_id, "last_id": header.last_id,
        "pid": header.pid, "rank": None if header.rank < 0 else header.rank, "infos": infos,
        "sites": sites, "open": slots, "tail": tail, "thread_names": names,
        "wrapped": header.ring_blocks != 0, "columns": columns, "tallies": tallies,
        "moments": {i: moments.moments[i] for i in range(<int>MOMENTS) if moments.moments[i].at},
        "history_is_whole": not moments.incomplete,
    }


cdef array no_sums = array("q")


def add_sums(bytes data not None, dict sums not None, dict described not None):
    """Adds each site's counters to `sums`, by its key, and returns the writer's pid.

    `described` gets its definition and its caller's key. What is damaged or unfinished is left out.
    """
    cdef char* start = data
    cdef int64_t offset = padded(sizeof(Header), 16), size = len(data), key_at, i
    cdef Entry entry
    cdef Totals* site
    cdef array whole
    cdef list keys = [], callers = []
    if size < offset or memcmp(start, b"PIPESPAN", 8) or (<Header*>start).version != VERSION:
        return 0
    while offset + <int64_t>sizeof(Entry) <= size:
        memcpy(&entry, start + offset, sizeof(Entry))
        offset += sizeof(Entry)
        if entry.kind == 0 or not 0 <= entry.size <= size - offset:
            break
        if entry.kind == SITE:
            site, key_at = <Totals*>(start + offset), offset + sizeof(Totals)
            if not 0 <= entry.size - <int64_t>sizeof(Totals) >= site.key_size >= 0:
                break
            key = start[key_at:key_at + site.key_size]
            if (whole := sums.get(key)) is None:
                whole = sums[key] = clone(no_sums, len(COUNTERS), True)
                if key not in described:
                    described[key] = start[key_at + site.key_size:offset + entry.size], None
            for i in range(<int64_t>sizeof(Counters) // 8):
                whole.data.as_longlongs[i] += (<int64_t*>&site.sums)[i]
            keys.append(key)
            callers.append(site.caller)
        offset += padded(entry.size, 16)
    for key, caller in zip(keys, callers):
        if 0 <= caller < len(keys) and described[key][1] is None:
            described[key] = described[key][0], keys[caller]
    return (<Header*>start).pid


def gained(array now not None, array before):
    """As `Counters.less`, for two results of `add_sums`."""
    cdef list gains = now.tolist()
    cdef int i
    if before is not None:
        for i in range(<int>COUNTERS_IN_HISTORY):
            gains[i] = max(0, now.data.as_longlongs[i] - before.data.as_longlongs[i])
    return gains


cdef tuple parse_tally(char* start, int64_t size):
    """Its site, name, note and numbers."""
    cdef Tally tally
    memcpy(&tally, start, min(size, <int64_t>sizeof(Tally)))
    if not is_whole(&tally, size):
        raise ValueError("it is damaged: a tally is too short")
    cdef int64_t name = sizeof(Tally) + 8 * tally.count, note = name + tally.name_size
    return (
        tally.site,
        start[name:note].decode("utf-8", "replace"),
        start[note:size].decode("utf-8", "replace"),
        memoryview(start[sizeof(Tally):name]).cast("q").tolist(),
    )


cdef int64_t read_totals(Totals* totals, char* start, int64_t size, int64_t version) except -1:
    """Returns how many bytes they take. Version 1 has fewer counters, and no `ended`."""
    cdef int64_t head = <char*>&totals.sums - <char*>totals
    cdef int64_t tail = <char*>&totals.ended - <char*>&totals.key_size
    if version > 1:
        head, tail = head + sizeof(Counters), tail + sizeof(int64_t)
    else:
        head += COUNTERS_IN_VERSION_1 * sizeof(int64_t)
    if size < head + tail:
        raise ValueError("it is damaged: a stage's totals are too short")
    memset(totals, 0, sizeof(Totals))
    memcpy(totals, start, head)
    memcpy(<char*>totals + (<char*>&totals.key_size - <char*>totals), start + head, tail)
    return head + tail


cdef dict parse_site(char* start, int64_t size, int64_t version):
    cdef Totals totals
    cdef Slow* slow
    cdef int i
    cdef int64_t taken = read_totals(&totals, start, size, version)
    start, size = start + taken, size - taken
    if not 0 <= totals.key_size <= size:
        raise ValueError("it is damaged: a stage's name is too long")
    slowest = []
    for i in range(<int>SLOWEST):
        slow = &totals.slowest[i]
        if slow.self_ns > 0 and slow.key_size <= SLOWEST_KEY_BYTES:
            slowest.append({
                "duration_ns": slow.self_ns, "start_ns": slow.start, "item": slow.item,
                "step": slow.step, "background": bool(slow.flags & BACKGROUND),
                "key": None if slow.key_size < 0 else slow.key[:slow.key_size].decode(
                    "utf-8", "ignore"
                ),
            })
    return {
        "key": start[:totals.key_size].decode("utf-8", "backslashreplace"),
        "definition": start[totals.key_size:size],
        "caller": totals.caller,
        "sums": totals.sums,
        "ended": totals.ended,
        "histogram": {i: totals.histogram[i] for i in range(<int>BUCKETS) if totals.histogram[i]},
        "slowest": slowest,
    }


def open_block(slot, int pid, bytes thread_name not None, int64_t duration):
    """A block with one span that has not ended, so that it is read like any other."""
    cdef int64_t size = sizeof(Mark) + padded(len(thread_name), 8) + sizeof(Wide)
    cdef Block block = Block(BLOCK_MAGIC, 0, 1 << 16 | size >> 3)
    cdef Mark mark = Mark(THREAD_MARK, 0, len(thread_name), pid, slot["tid"])
    cdef Wide span
    memset(&span, 0, sizeof(span))
    span.kind, span.flags, span.site, span.step = WIDE, OPEN, slot["site"], -1
    span.id, span.parent, span.start = slot["id"], slot["parent"], slot["start"]
    span.item, span.duration = slot["item"], duration
    return b"".join([
        (<char*>&block)[:sizeof(Block)],
        (<char*>&mark)[:sizeof(Mark)],
        thread_name.ljust(padded(len(thread_name), 8), b"\0"),
        (<char*>&span)[:sizeof(Wide)],
    ])
