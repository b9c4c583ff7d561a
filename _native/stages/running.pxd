from libc.stdint cimport int64_t


cpdef void waited(int64_t ns) noexcept
