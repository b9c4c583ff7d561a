from libc.stdint cimport int64_t


cdef struct Split:
    int64_t blocked_ns
    int64_t gil_ns
    int64_t no_core_ns


cdef struct Usage:  # one thread's clocks when they were last read
    int64_t wall
    int64_t cpu
    int64_t others_cpu
    int64_t sleeps
    int64_t run_queue
    int fd


cdef void begin(Usage* usage, int64_t now) noexcept
cdef Split measure(Usage* usage, int64_t now, int64_t stretch) noexcept
cdef void end(Usage* usage) noexcept
