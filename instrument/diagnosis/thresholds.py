"""Every figure at which the diagnosis changes its mind. docs/diagnosis.md says what they decide."""

MOSTLY = 0.5  # a part above this share of its whole stands for the whole

# The verdict
STARVED_ABOVE = 0.10
FEWEST_STEPS = 4
SHORTEST_NS = 1_000_000
HUNG_NS = 1_000_000_000  # a call that is still open after this long is pointed out
WORTHWHILE = 1.1  # the least gain of a remedy
NEARLY_AS_GOOD = 0.9  # a smaller or plainer change wins with this much of the best gain
# What the model itself may miss of a gain, as powers of it and then as factors:
DOUBT_POWERS, DOUBT_FACTORS = (0.87, 1, 1.08), (0.99, 1, 1.03)
NOTABLE = 0.10  # of the loop's time, for something that is no part of the verdict to be mentioned
LONG_FIRST_BATCHES = 2 * NOTABLE  # the same, for the wait for first batches
SMALLEST_CAUSE = 0.02  # of the wait, for a cause to be named
STRAY_LOOKS = 2  # the main thread may be seen running this often, and still count as idle

# Advice
UNEVEN = 2  # times the wait of a step in another part of the run
SHARED_ROOM = 1.25  # of /dev/shm, for each byte of the batches under way
MANY_NUMBERS = 500  # in the lists of one sample
WASTED, WASTED_BYTES = 8, 128 << 10  # times what is kept, and for one sample
OVERSIZED = 4  # times the pixels that are kept
VIEWS = 2  # times a batch's own bytes
UNKNOWN_LINE = 0.5  # of a stage's time, taken for its costliest line if none was timed
PARTS_OF_A_RUN = 4  # each is modelled alone, if the costs change as the run goes
MOST_RIVALS = 4  # the ranks after the worst that may limit what a change gains
MOST_SHARERS = 8  # other loaders with the same setting, on which a change is tried too
MOST_WORKERS, MOST_THREADS = 16, 32  # that are proposed, unless there are more cores
WORK_WAITS = 0.5  # time blocked over CPU time, above which more workers than cores are tried
DEEPER_PREFETCH = 4, 8, 16  # the prefetch factors that are tried for slow calls
BUFFERED_STEPS = 2  # a proposed buffer holds the items of this many steps
SPARE_DESCRIPTORS = 128  # open files that a program needs beside those of its batches
MANY_TENSORS = 8  # in a batch; more are worth packing into a few
PACKING_GROWS = 2  # times the bytes that are in tensors now, for tensors to be proposed
READ_AHEAD = 2  # times a step's items, made before the first batch, for a buffer to be blamed
NEXT_BOTTLENECK = 0.2  # of a step after a change, for a stage to be named as the next
CLEAR_GAIN = 1.2  # a gain that may be less is given with one more digit

# Lanes
SATURATED = 0.85  # a producer this busy sets the pace, whatever its consumer does meanwhile
WAITED_FOR = 0.03  # of a step; a producer that is waited for less sets no pace
STALL_FACTOR = 10  # times the median, for a call that more workers do not shorten
CONTENDS_FOR_GIL = 0.15  # of a stage's time
GIL_IS_SCARCE = 0.10  # of a step
GIL_BOUND = 0.25
SHORT_OF_CORES = 0.2
LIGHT_BATCH_NS = 2_000_000  # to pass, by its contents: most of that is a fixed cost
BUSY_HOST = 0.75  # of the cores that the process wanted and may use
GIL_ROOM = 1.05  # of a step: as much CPU time may be put down to holding one GIL
ONCE_A_STEP = 1.1  # items a step; a stage that makes fewer works on whole batches
SHORTFALL = 0.1  # of an item for each thread; a buffer that lacks less costs no wait

# Around the loader
DOES_NOTHING = 0.05  # of a step: code that has less is no training loop
TRACED_STEPS_SUFFICE = 0.8  # of the usual step; if they are shorter, the rest is not known
MOST_SLOWED = 3  # times the tracer's own estimate: the most that is taken off for tracing
SMALLEST_PART = 0.01  # of the loop's time, for a part of the step or its line to be named

# Ranks
IN_STEP = 0.1  # ranks whose counts and times of steps differ by less wait for one another

# Over time
SLOWER = 1.25  # a step
WAITS_LONGER = 1.5
FEWEST_STEPS_TO_COMPARE = 8
ONSET = 0.25  # of the whole rise
BASELINE = 0.25  # of the windows before a slowdown: these first ones give the wait that was usual

# Two runs compared. Below any of the first four, a change is as likely to be the scheduler's.
LEAST_OF_STAGES = 0.05  # a stage's share of all stages' time
LEAST_OF_LOOP = 0.01  # a stage's share of the loops' time
LEAST_WAIT = 0.05  # the wait's share of the loops' time
LEAST_GROWTH_NS = 5_000_000  # over the whole run
SAME_SIZE = 0.05  # a short last batch changes the mean size of a batch by up to this share
BATCHED_ABOVE = 1.5  # items a step; a stage that makes more is taken to make samples

# Hangs
UNUSUAL_STALL = 5  # times as long as a step has taken on average
LONG_STALL_NS = 10_000_000_000  # a stall this long needs no other sign of being stuck
LEFT_EARLY = 0.5  # of another rank's wait; a rank that ended before then has caused it

# Outliers
UNLUCKY_TURN = 20  # times the mean call, which a thread may spend in the queue for the GIL
STRAGGLER_FACTOR = 3
STRAGGLER_EXCESS_NS = 1_000_000
STRAGGLER_OF_STEP = 0.5
STRAGGLER_OF_STARVED_STEP = STRAGGLER_OF_STEP / 2  # less of a step is enough in a starved loop
USUAL_CALLS = 0.8  # of a process's calls; a straggler is well above all of these
FEWEST_OWN_CALLS = 10  # for a process's own calls to say what is usual there
ENDS_NEAR_A_WAIT = 2  # times a wait, from its start; a call that ends by then may have caused it
SLOW_FACTOR = 1.5
SLOW_SHARE = 0.2  # of a slow worker's or rank's time
SLOW_EXCESS_NS = 10 * STRAGGLER_EXCESS_NS  # the least that a slow worker or rank loses in all
FEWEST_CALLS_TO_COMPARE = 3  # of a stage, in a worker or rank

# Inside a stage
SOME_GARBAGE = 0.02  # of a stage's time; less stays part of it
TINY_SAMPLE_NS = 20_000  # with its part of collating
SMALLEST_BATCH = 16  # that is worth fetching at once

# The state of the process
COPIED_BYTES = 64 << 20  # by one worker
LEAKED_BYTES = 32 << 20
FEWEST_MEMORY_POINTS = 8
LEAK_MARKS = 2, 4, 6, 7, 8  # eighths of the run, between which a leak has to keep growing
STEADY = 0.4  # of an even growth, in each stretch
FULL, TIGHT = 0.1, 0.25  # of /dev/shm is free
LIBRARY_AT_WORK = 0.25  # of the workers' own CPU time
CROWDED = 0.3  # time without a core, over time with one
FEWEST_IDENTICAL, FEWEST_IN_COMMON = 8, 16
BEYOND_CHANCE = 3  # samples in common, for each one that recurs within a worker
FEWEST_WATCHED, FEWEST_KEPT = 4, 32  # batches
NEARLY_ALL = 0.9
KEPT_BYTES = 256 << 20
MANY_DESCRIPTORS = 0.5  # of the limit on open files, held by batches that are kept

# Wrong data
FEWEST_REPEATED = 8  # among the indices or samples that a census has kept
MOST_DUPLICATES = 0.15  # of its samples, that a dataset may have by itself
PADDING = 0.02  # of an epoch, which a sampler may add or drop beside a batch for each rank
SPARSE_INDICES = 0.5  # of the dataset; a rank that draws fewer indices has a share of its own
FEWEST_ALIKE_EPOCHS = 3  # with the same order, or all of them in a shorter run

# Skipped batches
FEWEST_SKIPPED = 16
NO_STEP_NS = 500_000  # of the loop's own time, for a batch that it may have thrown away
NO_STEP = 0.05  # the same, as a share of its later steps
LESS_THAN_A_STEP = 0.5  # of the last steps' own time; a window with less may be part of a skip
WINDOWS_BESIDE_A_SKIP = 4  # the start-up, the one in which the skip ends, and two of steps
FEWEST_WORKING_WINDOWS = 2  # after a skip, in which the loop takes real steps
BEYOND_GATHERING = 2  # times the batches that the loop gathers for one step
