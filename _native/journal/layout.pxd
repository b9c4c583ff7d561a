# The bytes of a journal, shared by its writer and its reader. docs/formats.md explains them.
# Stored runs must keep opening: any change here needs a new VERSION and a reader for the old one.

from libc.stdint cimport int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t

from _native.system cimport platform


cdef enum:
    VERSION = 2
    BLOCK_MAGIC = 0x4B4C4250
    THREAD_NAMES = 32
    SLOTS_PER_ENTRY = 32
    SLOWEST = 5
    SLOWEST_KEY_BYTES = 160
    BUCKETS = 172
    MOMENTS = 128
    COUNTERS_IN_VERSION_1 = 32
    COUNTERS_IN_HISTORY = 43  # those before the samples

cdef enum Outcome:
    OK, EXHAUSTED, ERROR, CANCELLED, OPEN

# The `.totals` file: a Header, then entries until one of kind 0.

cdef enum EntryKind:
    PADDING = 1
    INFO = 2  # JSON
    TAIL = 3  # the Block being filled
    SITE = 4  # Totals, then the key and the JSON definition
    SLOTS = 5
    HISTORY = 6  # Moments
    COLUMN = 7
    TALLY = 8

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
    int64_t self_ns  # with the user spans inside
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
    # A DataLoader's wait for each worker's first batch, where that is not in `first_wait_ns`:
    int64_t early_wait_ns
    int64_t early_calls
    # An outermost stage: the CPU time of its whole process, during this much time:
    int64_t process_cpu_ns
    int64_t process_wall_ns
    # A stage that a thread reads for the main thread:
    int64_t taker_ns  # from one of the main thread's takes to the next
    int64_t taker_wait_ns  # the part of that spent waiting for the item
    int64_t held_back_ns  # the reading thread's wait for room
    # A DataLoader's start-up:
    int64_t worker_starts
    int64_t init_ns  # in `worker_init_fn`, summed over the workers
    int64_t open_ns  # the same for an iterable dataset's `__iter__`
    int64_t gc_ns  # garbage collection within a stage, after the first batch
    # The rest are samples, which stand for the whole run.
    int64_t full_gcs
    int64_t full_gc_ns
    int64_t overhead_ns  # of what pipespan does for this stage besides spans
    # The calls whose lines were timed:
    int64_t traced_calls
    int64_t traced_ns
    int64_t slowed_ns  # the part of that which tracing is estimated to have added
    int64_t tracing_ns  # what the samples that began in this stage have cost
    int64_t loaders  # DataLoader objects that were built
    # Looks at a loop:
    int64_t looks
    int64_t looks_while_main_ran  # at a loop on another thread
    int64_t looks_with_cuda
    int64_t gpu_checked_ns  # of the wait
    int64_t gpu_idle_ns  # within that
    # What a DataLoader's batches are made of:
    int64_t weighed
    int64_t tensors
    int64_t tensor_bytes
    int64_t pickled_bytes
    int64_t objects
    # Code around a loader, in the gaps between the loader's calls:
    int64_t gaps
    int64_t gaps_ns
    int64_t wrapper_ns
    int64_t gaps_with_training
    int64_t gaps_with_a_module

cdef struct Totals:
    int64_t site
    int64_t caller  # the site of the first stage seen around this one; -1 for none
    int64_t slow_floor  # the self time that a span must beat to join `slowest`
    Counters sums
    int64_t key_size
    int64_t histogram[BUCKETS]  # of self time
    Slow slowest[SLOWEST]
    int64_t ended  # its last call as an outermost stage

cdef struct Moment:
    int64_t at  # 0 when free
    int64_t ended  # the last outermost call before it
    int64_t begins  # the site whose pass begins here; -1 for none

cdef struct Moments:
    int64_t incomplete  # some counters have no column for lack of room
    Moment moments[MOMENTS]  # in no order

cdef struct Column:  # one counter at each of the moments
    int64_t site
    int64_t counter
    int64_t values[MOMENTS]

cdef struct Tally:  # followed by `count` numbers, the name and a note
    int64_t site  # -1 for the whole process
    int64_t count
    int64_t name_size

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


cdef inline bint is_whole(Tally* tally, int64_t size) noexcept:
    size -= sizeof(Tally)
    return size >= 0 and 0 <= tally.count <= size // 8 and (
        0 <= tally.name_size <= size - 8 * tally.count
    )


cdef inline int bucket(int64_t ns) noexcept:
    """Four buckets to each power of two, from 4 ns to five hours."""
    cdef int shift = platform.top_bit(ns | 4) - 2
    return min(4 * shift + <int>(ns >> shift), BUCKETS - 1)
