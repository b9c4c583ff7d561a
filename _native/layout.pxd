# The bytes of a journal, shared by its writer and its reader. docs/formats.md explains them.
# Stored runs must keep opening: any change here needs a new VERSION and a reader for the old one.

from libc.stdint cimport int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t

from _native cimport platform


cdef enum:
    VERSION = 1
    BLOCK_MAGIC = 0x4B4C4250
    THREAD_NAMES = 32
    SLOTS_PER_ENTRY = 32
    SLOWEST = 5
    SLOWEST_KEY_BYTES = 160
    BUCKETS = 172

cdef enum Outcome:
    OK, EXHAUSTED, ERROR, CANCELLED, OPEN

# The `.totals` file: a Header, then entries until one of kind 0.

cdef enum EntryKind:
    PADDING = 1
    INFO = 2  # JSON
    TAIL = 3  # the Block being filled
    SITE = 4  # Totals, then the key and the JSON definition
    SLOTS = 5

cdef struct ThreadName:
    int64_t tid
    char name[40]

cdef struct Header:
    char magic[8]
    int64_t version
    int64_t size
    int64_t block_size
    int64_t ring_blocks  # 0 until the ring has wrapped
    int64_t ring_position
    int64_t first_id
    int64_t last_id
    int64_t pid
    int64_t rank
    int64_t threads_named
    ThreadName threads[THREAD_NAMES]

cdef struct Entry:
    int64_t kind
    int64_t size  # of what follows; the next entry starts at a multiple of 16

cdef struct Slot:  # an open span
    int64_t id  # 0 when free
    int64_t parent
    int64_t start
    int64_t item
    int64_t tid
    int64_t site

cdef struct Slow:
    int64_t self_ns
    int64_t start
    int64_t step  # in the background: the id of the outermost span
    int64_t item
    int32_t flags
    int32_t key_size  # -1: no key
    char key[SLOWEST_KEY_BYTES]

cdef struct Counters:
    int64_t items
    int64_t total_ns
    int64_t self_ns
    int64_t exhausted
    int64_t errors
    int64_t cancelled
    int64_t inner_ns  # self time of the user spans inside a stage
    int64_t first_ns  # self and inner time spent on a first batch
    int64_t first_items
    int64_t measured_ns  # self time covered by the thread's CPU clock
    int64_t off_cpu_ns
    int64_t blocked_ns  # these three split the time off the CPU after the first batch
    int64_t gil_ns
    int64_t no_core_ns
    int64_t held_up_ns  # waiting for the GIL between spans
    int64_t memory_bytes
    int64_t self_memory_bytes
    int64_t device_ns
    # A stage that a loop reads:
    int64_t steps
    int64_t wait_ns
    int64_t first_steps
    int64_t first_wait_ns
    int64_t last_wait_ns  # for the call that found the end
    int64_t loop_ns  # between one item and the call for the next
    int64_t loop_wait_ns  # the part of that spent waiting for other pipelines
    int64_t loop_blocked_ns
    int64_t loop_gil_ns
    int64_t loop_no_core_ns
    # A stage behind a queue:
    int64_t deliveries
    int64_t queue_wait_ns
    int64_t queue_full_ns
    int64_t occupancy

cdef struct Totals:
    int64_t site
    int64_t caller  # the site of the first stage seen around this one; -1 for none
    int64_t slow_floor  # the self time that a span must beat to join `slowest`
    Counters sums
    int64_t key_size
    int64_t histogram[BUCKETS]  # of self time
    Slow slowest[SLOWEST]

# The `.spans` file: a ring of blocks, each a Block and then records.

cdef struct Block:
    int64_t magic
    int64_t base_id
    int64_t fill  # serial << 32 | spans << 16 | bytes / 8: one store publishes a record

cdef enum RecordKind:
    NARROW = 1
    WIDE = 2
    # Marks hold for the spans after them in their block.
    THREAD_MARK = 3
    TAGS_MARK = 4
    KEY_MARK = 5
    KEY_NUMBER_MARK = 6
    TINY = 7
    TINY_NEXT_STEP = 8

cdef enum Flag:  # the low three bits are the Outcome
    OUTCOME_BITS = 7
    KEYED = 8
    BACKGROUND = 16
    ASYNC = 32
    DETACHED = 64
    MEASURED = 128
    QUEUED = 256
    LINKED = 512
    TICKETED = 1024
    MEMORY = 2048
    STORED_FLAGS = 4095

cdef struct Tiny:  # with the flags and step of the span before it, or that step plus one
    uint8_t kind
    uint8_t parent  # id less parent; 0 for none
    uint16_t site
    int16_t id  # less the block's base_id
    uint16_t end  # less that of the span before it
    uint16_t duration
    uint16_t self_ns
    uint32_t item  # plus one

cdef struct Narrow:
    uint8_t kind
    uint8_t flags
    uint16_t site
    int16_t id  # less the block's base_id
    uint16_t parent  # id less parent; 0 for none
    int64_t start
    uint32_t duration
    uint32_t self_ns
    uint32_t item  # plus one
    uint32_t step  # plus one; in the background, id less the outermost span's

cdef struct Wide:  # followed by `size` bytes of JSON notes
    uint8_t kind
    uint8_t unused
    uint16_t size
    uint16_t flags
    uint16_t site
    int64_t id
    int64_t parent
    int64_t start
    int64_t duration
    int64_t self_ns
    int64_t item
    int64_t step
    int64_t off_cpu_ns
    int64_t memory_bytes
    int64_t link  # a span id, or minus a ticket
    int64_t ticket
    int64_t occupancy

cdef struct Mark:  # followed by `size` bytes of text
    uint8_t kind
    uint8_t unused
    uint16_t size
    int32_t pid
    int64_t number  # the thread id, or a key's number (-1: none)


cdef inline int64_t padded(int64_t size, int64_t unit) noexcept:
    return (size + unit - 1) & -unit


cdef inline int bucket(int64_t ns) noexcept:
    """Four buckets to each power of two, from 4 ns to five hours."""
    cdef int shift = platform.top_bit(ns | 4) - 2
    return min(4 * shift + <int>(ns >> shift), BUCKETS - 1)
