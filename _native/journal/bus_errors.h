/* A SIGBUS handler that leaves every signal but its own to whichever handler it found. */
#ifndef PIPESPAN_BUS_ERRORS_H
#define PIPESPAN_BUS_ERRORS_H

#include <errno.h>
#include <signal.h>
#include <string.h>

static struct sigaction ps_other_action;
static int (*ps_rescue)(char *address);

static void ps_on_bus_error(int number, siginfo_t *info, void *context) {
    int saved = errno;
    int is_fault = info->si_code == BUS_ADRERR || info->si_code == BUS_OBJERR;
    (void)context;
    if (!is_fault || !ps_rescue((char *)info->si_addr)) {
        sigaction(number, &ps_other_action, NULL);
        /* That handler may hand the signal back, and then it must end the process. */
        memset(&ps_other_action, 0, sizeof ps_other_action);
        ps_other_action.sa_handler = SIG_DFL;
        if (!is_fault) raise(number); /* a fault comes again by itself */
    }
    errno = saved;
}

static inline int ps_catches_bus_errors(void) {
    struct sigaction now;
    return !sigaction(SIGBUS, NULL, &now) && now.sa_sigaction == ps_on_bus_error;
}

static inline void ps_catch_bus_errors(int (*rescue)(char *address)) {
    struct sigaction ours;
    if (ps_catches_bus_errors()) return;
    memset(&ours, 0, sizeof ours);
    sigemptyset(&ours.sa_mask);
    ours.sa_sigaction = ps_on_bus_error;
    ours.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART;
    ps_rescue = rescue;
    sigaction(SIGBUS, &ours, &ps_other_action);
}

static inline void ps_leave_bus_errors(void) {
    if (ps_catches_bus_errors()) sigaction(SIGBUS, &ps_other_action, NULL);
}

#endif
