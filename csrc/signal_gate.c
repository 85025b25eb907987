#include "signal_gate.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>

static pthread_t main_thread;
static int depth;
static uint32_t deferred;
static struct sigaction originals[32];

/* A bit for each signal that came. OPEN tells a handler that is late, on another thread, to pass it on. */
enum { OPEN = 1 };
static _Atomic uint32_t arrived = OPEN;

static void note(int signum) {
    if (atomic_fetch_or(&arrived, 1u << signum) & OPEN) raise(signum);
}

static void restore_handlers(void) {
    for (; deferred; deferred &= deferred - 1) {
        int signum = __builtin_ctz(deferred);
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
    struct sigaction noting = {.sa_handler = note, .sa_flags = SA_ONSTACK};
    if (!sigaction(signum, &noting, &originals[signum])) deferred |= 1u << signum;
}

void gate_leave(void) {
    if (!pthread_equal(pthread_self(), main_thread) || !depth || --depth) return;
    restore_handlers();
    for (uint32_t due = atomic_exchange(&arrived, OPEN); due; due &= due - 1) raise(__builtin_ctz(due));
}
