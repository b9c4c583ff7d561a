"""Every figure at which the diagnosis changes its mind. docs/diagnosis.md says what they decide."""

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

# Advice
UNEVEN = 2  # times the wait of a step in another part of the run
SHARED_ROOM = 1.25  # of /dev/shm, for each byte of the batches under way
MANY_NUMBERS = 500  # in the lists of one sample
WASTED, WASTED_BYTES = 8, 128 << 10  # times what is kept, and for one sample
OVERSIZED = 4  # times the pixels that are kept
VIEWS = 2  # times a batch's own bytes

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

# Around the loader
DOES_NOTHING = 0.05  # of a step: code that has less is no training loop
TRACED_STEPS_SUFFICE = 0.8  # of the usual step; if they are shorter, the rest is not known

# Ranks
IN_STEP = 0.1  # ranks whose counts and times of steps differ by less wait for one another

# Over time
SLOWER = 1.25  # a step
WAITS_LONGER = 1.5
FEWEST_STEPS_TO_COMPARE = 8
ONSET = 0.25  # of the whole rise

# Outliers
UNLUCKY_TURN = 20  # times the mean call, which a thread may spend in the queue for the GIL
STRAGGLER_FACTOR = 3
STRAGGLER_EXCESS_NS = 1_000_000
STRAGGLER_OF_STEP = 0.5
SLOW_FACTOR = 1.5
SLOW_SHARE = 0.2  # of a slow worker's or rank's time

# Inside a stage
SOME_GARBAGE = 0.02  # of a stage's time; less stays part of it
TINY_SAMPLE_NS = 20_000  # with its part of collating
SMALLEST_BATCH = 16  # that is worth fetching at once

# The state of the process
COPIED_BYTES = 64 << 20  # by one worker
LEAKED_BYTES = 32 << 20
FEWEST_MEMORY_POINTS = 8
STEADY = 0.4  # of an even growth, in each stretch
FULL, TIGHT = 0.1, 0.25  # of /dev/shm is free
LIBRARY_AT_WORK = 0.25  # of the workers' own CPU time
CROWDED = 0.3  # time without a core, over time with one
FEWEST_IDENTICAL, FEWEST_IN_COMMON = 8, 16
BEYOND_CHANCE = 3  # samples in common, for each one that recurs within a worker
FEWEST_WATCHED, FEWEST_KEPT = 4, 32  # batches
NEARLY_ALL = 0.9
KEPT_BYTES = 256 << 20

# Wrong data
FEWEST_REPEATED = 8  # among the indices or samples that a census has kept
MOST_DUPLICATES = 0.15  # of its samples, that a dataset may have by itself
PADDING = 0.02  # of an epoch, which a sampler may add or drop beside a batch for each rank

# Skipped batches
FEWEST_SKIPPED = 16
NO_STEP_NS = 500_000  # of the loop's own time, for a batch that it may have thrown away
NO_STEP = 0.05  # the same, as a share of its later steps
