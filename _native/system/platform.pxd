from cpython.object cimport PyObject
from cpython.pystate cimport PyThreadState
from libc.stdint cimport int64_t, uint64_t, uintptr_t


ctypedef void (*ForkHandler)() noexcept


cdef extern from "platform.h":
    bint likely "ps_likely"(bint condition) noexcept
    bint unlikely "ps_unlikely"(bint condition) noexcept
    int top_bit "ps_top_bit"(uint64_t value) noexcept
    int low_bit "ps_low_bit"(uint64_t value) noexcept
    uintptr_t stack_address "ps_stack_address"() noexcept
    uint64_t increment "ps_increment"(uint64_t* counter) noexcept
    uint64_t load "ps_load"(uint64_t* counter) noexcept
    void publish "ps_publish"(int64_t* target, int64_t value) noexcept

    uint64_t thread_id "ps_thread_id"(PyThreadState* state) noexcept
    uint64_t context_version "ps_context_version"(PyThreadState* state) noexcept
    void* context "ps_context"(PyThreadState* state) noexcept

    int CLOCK_MONOTONIC, CLOCK_REALTIME, CLOCK_THREAD_CPUTIME_ID, CLOCK_PROCESS_CPUTIME_ID
    int64_t read_clock "ps_read_clock"(int clock) noexcept
    uint64_t counter "ps_counter"() noexcept
    int64_t scale "ps_scale"(uint64_t ticks, uint64_t rate) noexcept
    bint counter_is_invariant "ps_counter_is_invariant"() noexcept

    int at_fork "pthread_atfork"(ForkHandler before, ForkHandler parent, ForkHandler child) noexcept
    int reserve "ps_reserve"(int fd, int64_t offset, int64_t size) noexcept
    void stack_bounds "ps_stack_bounds"(uintptr_t* low, uintptr_t* high) noexcept
    int64_t sleeps "ps_sleeps"() noexcept
    int open_run_queue "ps_open_run_queue"() noexcept
    int64_t run_queue "ps_run_queue"(int fd) noexcept
    int64_t cpu_of_thread "ps_cpu_of_thread"(int64_t tid) noexcept
    int list_threads "ps_list_threads"(int64_t* tids, int most) noexcept
    bint thread_state "ps_thread_state"(int64_t tid, int64_t* ran, int64_t* queued) noexcept
    int waits_for_a_thread "ps_waits_for_a_thread"(int64_t tid) noexcept

    object call_one "ps_call_one"(object function, object argument)
    # Takes over a new reference, or raises the pending exception if there is none.
    object owned "(PyObject*)"(PyObject* result)
    int check_signals "PyErr_CheckSignals"() except -1
