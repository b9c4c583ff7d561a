/* Threads that Python does not know of: they get no signal, and keep no process alive. */
#ifndef PIPESPAN_THREADS_H
#define PIPESPAN_THREADS_H

#include "platform.h"
#include <signal.h>

typedef struct {
    pthread_t handle;
    int64_t tid;
    void (*work)(void *);
    void *argument;
} ps_Thread;

static void *ps_run_thread(void *thread) {
    ps_Thread *self = (ps_Thread *)thread;
#if defined(__linux__)
    self->tid = syscall(SYS_gettid);
    pthread_setname_np(pthread_self(), "pipespan");
#endif
    self->work(self->argument);
    return NULL;
}

static inline int ps_start_thread(ps_Thread *thread, void (*work)(void *), void *argument) {
    sigset_t all, before;
    int error;
    thread->work = work, thread->argument = argument;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    error = pthread_create(&thread->handle, NULL, ps_run_thread, thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return !error;
}

/* Linux still counts a thread for a moment after it has been joined, and `os.fork` would warn. */
static inline void ps_join_thread(ps_Thread *thread) {
    struct timespec moment = {0, 20000};
    pthread_join(thread->handle, NULL);
    for (int i = 0; i < 5000 && ps_cpu_of_thread(thread->tid) >= 0; i++) nanosleep(&moment, NULL);
}

static pthread_mutex_t ps_mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t ps_woken = PTHREAD_COND_INITIALIZER;

#define ps_lock() pthread_mutex_lock(&ps_mutex)
#define ps_unlock() pthread_mutex_unlock(&ps_mutex)
#define ps_wake() pthread_cond_broadcast(&ps_woken)
#define ps_renew_lock() (pthread_mutex_init(&ps_mutex, NULL), pthread_cond_init(&ps_woken, NULL))

/* Gives up the lock for `ns`, or until `ps_wake`. */
static inline void ps_doze(int64_t ns) {
    int64_t end = ps_read_clock(CLOCK_REALTIME) + ns;
    struct timespec until = {end / 1000000000, end % 1000000000};
    pthread_cond_timedwait(&ps_woken, &ps_mutex, &until);
}

#endif
