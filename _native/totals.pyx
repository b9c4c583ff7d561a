"""Reads a `.totals` file. Its bytes may be cut off or hostile, so every size is checked."""

from libc.stdint cimport int64_t
from libc.string cimport memcmp, memcpy, memset

from _native.layout cimport (
    BACKGROUND, BLOCK_MAGIC, BUCKETS, INFO, OPEN, PADDING, SITE, SLOTS, SLOWEST,
    SLOWEST_KEY_BYTES, TAIL, THREAD_MARK, THREAD_NAMES, VERSION, WIDE,
    Block, Counters, Entry, Header, Mark, Slot, Slow, ThreadName, Totals, Wide, padded,
)

cdef Counters zero
memset(&zero, 0, sizeof(zero))

JOURNAL_VERSION = VERSION
HISTOGRAM_BUCKETS = BUCKETS
COUNTERS = tuple(<dict>zero)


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

    infos, sites, slots, tail, names = [], [], [], None, {}
    while offset + <int64_t>sizeof(Entry) <= size:
        memcpy(&entry, start + offset, sizeof(Entry))
        offset += sizeof(Entry)
        if entry.kind == 0:
            break
        if not (PADDING <= entry.kind <= SLOTS and 0 <= entry.size <= size - offset):
            raise ValueError(f"it is damaged at byte {offset}")
        if entry.kind == INFO:
            infos.append(data[offset:offset + entry.size])
        elif entry.kind == TAIL:
            tail = data[offset:offset + entry.size]
        elif entry.kind == SITE:
            sites.append(parse_site(start + offset, entry.size))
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
        "wrapped": header.ring_blocks != 0,
    }


cdef dict parse_site(char* start, int64_t size):
    cdef Totals totals
    cdef Slow* slow
    cdef int i
    if size < <int64_t>sizeof(Totals):
        raise ValueError("it is damaged: a stage's totals are too short")
    memcpy(&totals, start, sizeof(Totals))
    start, size = start + sizeof(Totals), size - sizeof(Totals)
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
