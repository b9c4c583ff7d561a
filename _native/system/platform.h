/* Every call that depends on the processor, the system or the Python version. */
#ifndef PIPESPAN_PLATFORM_H
#define PIPESPAN_PLATFORM_H

#include <Python.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define ps_likely(x) __builtin_expect(!!(x), 1)
#define ps_unlikely(x) __builtin_expect(!!(x), 0)
#define ps_top_bit(x) (63 - __builtin_clzll(x))
#define ps_low_bit(x) __builtin_ctzll(x)
#define ps_stack_address() ((uintptr_t)__builtin_frame_address(0))
#define ps_increment(p) __atomic_add_fetch((p), 1, __ATOMIC_SEQ_CST)
#define ps_load(p) __atomic_load_n((p), __ATOMIC_RELAXED)
/* Another process that sees this store also sees the stores before it. */
#define ps_publish(p, value) __atomic_store_n((p), (value), __ATOMIC_RELEASE)

#define ps_next_slot(iterator) (Py_TYPE(iterator)->tp_iternext)
#define ps_thread_id(state) ((state)->id)
/* Changes whenever the thread enters or leaves a contextvars.Context, as tasks do. */
#define ps_context_version(state) ((state)->context_ver)
#define ps_context(state) ((void *)(state)->context)

#define ps_trace_function() (PyThreadState_Get()->c_tracefunc)
#define ps_profile_function() (PyThreadState_Get()->c_profilefunc)

/* These run audit hooks. The public functions drop their errors, and from 3.13 there are no others. */
#if PY_VERSION_HEX < 0x030D0000
#define ps_set_trace(function, argument) _PyEval_SetTrace(PyThreadState_Get(), function, argument)
#else
#define ps_set_trace(function, argument) (PyEval_SetTrace(function, argument), 0)
#endif

/* Cython's own call first asks what else the function might be, at a tenth of a stage's cost. */
static inline PyObject *ps_call_one(PyObject *function, PyObject *argument) {
    if (!PyFunction_Check(function)) return PyObject_CallOneArg(function, argument);
    return ((PyFunctionObject *)function)->vectorcall(function, &argument, 1, NULL);
}

/* Python then calls the type's objects as it does functions: with no bound method and no tuple. */
static inline void ps_make_method_like(PyObject *kind, Py_ssize_t vectorcall_offset) {
    PyTypeObject *type = (PyTypeObject *)kind;
    type->tp_vectorcall_offset = vectorcall_offset;
    type->tp_call = PyVectorcall_Call;
    type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR;
    PyType_Modified(type);
}

static inline int64_t ps_read_clock(clockid_t clock) {
    struct timespec t;
    return clock_gettime(clock, &t) ? 0 : (int64_t)t.tv_sec * 1000000000 + t.tv_nsec;
}

#if defined(__x86_64__)
#include <cpuid.h>
#define ps_counter() ((uint64_t)__builtin_ia32_rdtsc())
#define ps_scale(ticks, rate) ((int64_t)(((__int128)(int64_t)(ticks) * (int64_t)(rate)) >> 32))
static inline int ps_counter_is_invariant(void) {
    unsigned a, b, c, d;
    return __get_cpuid(0x80000007, &a, &b, &c, &d) && (d >> 8 & 1);
}
#else
#define ps_counter() ((uint64_t)0)
#define ps_scale(ticks, rate) ((int64_t)0)
#define ps_counter_is_invariant() 0
#endif

/* Gives a file real blocks, so that a full disk is an errno here and not a SIGBUS later. */
static inline int ps_reserve(int fd, int64_t offset, int64_t size) {
    static const char zeros[16384] = {0};
    while (size > 0) {
        size_t part = size < (int64_t)sizeof zeros ? (size_t)size : sizeof zeros;
        ssize_t written = pwrite(fd, zeros, part, offset);
        if (written < 0 && errno == EINTR) continue;
        if (written <= 0) return written ? errno : ENOSPC;
        offset += written;
        size -= written;
    }
    return 0;
}

/* The extent of this thread's C stack; both 0 where it is unknown. */
static inline void ps_stack_bounds(uintptr_t *low, uintptr_t *high) {
    *low = *high = 0;
#if defined(__linux__)
    pthread_attr_t attributes;
    void *address;
    size_t size;
    if (pthread_getattr_np(pthread_self(), &attributes)) return;
    if (!pthread_attr_getstack(&attributes, &address, &size)) {
        *low = (uintptr_t)address;
        *high = *low + size;
    }
    pthread_attr_destroy(&attributes);
#elif defined(__APPLE__)
    *high = (uintptr_t)pthread_get_stackaddr_np(pthread_self());
    *low = *high - pthread_get_stacksize_np(pthread_self());
#endif
}

/* How often this thread gave up its core of its own accord; -1 where it is unknown. */
static inline int64_t ps_sleeps(void) {
#if defined(RUSAGE_THREAD)
    struct rusage usage;
    if (!getrusage(RUSAGE_THREAD, &usage)) return usage.ru_nvcsw;
#endif
    return -1;
}

static inline int ps_open_run_queue(void) {
#if defined(__linux__)
    return open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC);
#else
    return -1;
#endif
}

/* Nanoseconds this thread has spent ready to run but without a core; -1 where it is unknown. */
static inline int64_t ps_run_queue(int fd) {
    char text[96];
    const char *waiting;
    ssize_t size = fd < 0 ? -1 : pread(fd, text, sizeof text - 1, 0);
    if (size <= 0) return -1;
    text[size] = 0;
    waiting = strchr(text, ' '); /* sscanf would cost as much as the read */
    return waiting ? strtoll(waiting, NULL, 10) : -1;
}

/* The CPU time of a thread of this process, by its native id; -1 if it has ended or is unknown. */
static inline int64_t ps_cpu_of_thread(int64_t tid) {
#if defined(__linux__)
    /* pthread_getcpuclockid makes the same id, but may crash on a thread that has ended. */
    struct timespec t;
    if (!clock_gettime((clockid_t)(~(uint32_t)tid << 3 | 6), &t))
        return (int64_t)t.tv_sec * 1000000000 + t.tv_nsec;
#endif
    return -1;
}

/* Stores the native ids of this process's threads, and returns how many. */
static inline int ps_list_threads(int64_t *tids, int most) {
    int count = 0;
    struct dirent *entry;
    DIR *folder = opendir("/proc/self/task");
    if (!folder) return 0;
    while (count < most && (entry = readdir(folder)))
        if (entry->d_name[0] != '.') tids[count++] = atoll(entry->d_name);
    closedir(folder);
    return count;
}

static inline void ps_read_of_thread(int64_t tid, const char *name, char *text, size_t room) {
    ssize_t size = 0;
    int fd;
    snprintf(text, room, "/proc/self/task/%lld/%s", (long long)tid, name);
    if ((fd = open(text, O_RDONLY | O_CLOEXEC)) >= 0) {
        size = read(fd, text, room - 1);
        close(fd);
    }
    text[size > 0 ? size : 0] = 0;
}

/* Is the thread running, or ready to? Also gives how long it has run, and waited for a core. */
static inline int ps_thread_state(int64_t tid, int64_t *ran, int64_t *queued) {
    char text[96], *rest;
    ps_read_of_thread(tid, "schedstat", text, sizeof text);
    *ran = strtoll(text, &rest, 10);
    *queued = strtoll(rest, NULL, 10);
    ps_read_of_thread(tid, "stat", text, sizeof text);
    rest = strrchr(text, ')');
    return rest && rest[1] && rest[2] == 'R';
}

/* 1 if the thread sleeps until another wakes it, -1 if for a file, a socket or a time, or else 0. */
static inline int ps_waits_for_a_thread(int64_t tid) {
#if defined(SYS_futex)
    char text[64];
    ps_read_of_thread(tid, "syscall", text, sizeof text);
    if (text[0] >= '0' && text[0] <= '9') return atol(text) == SYS_futex ? 1 : -1;
#endif
    return 0;
}

#endif
