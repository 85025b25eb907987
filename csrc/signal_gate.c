#include "signal_gate.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <unistd.h>

_Static_assert(NSIG - 1 == GATE_LAST_SIGNAL, "a set of signals is one 64-bit word");

#define BIT(signum) (UINT64_C(1) << ((signum) - 1))
#define LOWEST(set) (__builtin_ctzll(set) + 1)

static pthread_t main_thread;
static int depth;
static uint64_t deferred;
static struct sigaction originals[NSIG];

/* A bit for each signal that came. OPEN, the bit of one that never does, tells a handler that is late,
 * on another thread, to pass its signal on. */
#define OPEN BIT(SIGKILL)
static _Atomic uint64_t arrived = OPEN;

/* To the process and not to this thread, which may have the signal blocked. */
static void resend(int signum) {
    int saved = errno;
    kill(getpid(), signum);
    errno = saved;
}

static void note(int signum) {
    if (atomic_fetch_or(&arrived, BIT(signum)) & OPEN) resend(signum);
}

static void restore_handlers(void) {
    for (; deferred; deferred &= deferred - 1) {
        int signum = LOWEST(deferred);
        struct sigaction found;
        sigaction(signum, &originals[signum], &found);
        if (found.sa_handler != note) sigaction(signum, &found, NULL); /* it was changed inside the gate */
    }
}

static void open_in_child(void) {
    restore_handlers();
    main_thread = pthread_self(), depth = 0, arrived = OPEN;
}

void gate_set_main_thread(unsigned long thread) {
    main_thread = (pthread_t)thread;
    pthread_atfork(NULL, NULL, open_in_child);
}

bool gate_enter(void) {
    if (!pthread_equal(pthread_self(), main_thread) || depth++) return false;
    arrived = 0;
    return true;
}

void gate_defer(int signum) {
    struct sigaction noting = {.sa_handler = note, .sa_flags = SA_ONSTACK | SA_RESTART};
    if (!sigaction(signum, &noting, &originals[signum])) deferred |= BIT(signum);
}

void gate_leave(void) {
    if (!pthread_equal(pthread_self(), main_thread) || !depth || --depth) return;
    restore_handlers();
    for (uint64_t due = atomic_exchange(&arrived, OPEN); due; due &= due - 1) resend(LOWEST(due));
}
