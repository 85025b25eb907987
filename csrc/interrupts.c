#include "interrupts.h"

#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>

#include "proctree.h"

static _Atomic int64_t latest_ms;
static struct sigaction behind; /* set once: a later handler may call ours, and the two would loop */

static void note(int signum, siginfo_t *info, void *context) {
    latest_ms = proc_now_ms();
    if (behind.sa_flags & SA_SIGINFO) behind.sa_sigaction(signum, info, context);
    else behind.sa_handler(signum);
}

void interrupts_watch(void) {
    struct sigaction found;
    if (sigaction(SIGINT, NULL, &found) || found.sa_handler == SIG_DFL || found.sa_handler == SIG_IGN) return;
    /* Such are the signal gate's and faulthandler's, which pass a signal on by sending it again. */
    if ((found.sa_flags & (SA_RESTART | SA_SIGINFO)) == SA_RESTART) return;
    if (!behind.sa_handler) behind = found;
    if (found.sa_handler != behind.sa_handler) return;
    found.sa_sigaction = note;
    found.sa_flags |= SA_SIGINFO;
    sigaction(SIGINT, &found, NULL);
}

int64_t interrupts_latest_ms(void) { return latest_ms; }
