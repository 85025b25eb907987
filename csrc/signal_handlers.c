#define _GNU_SOURCE
#include "signal_handlers.h"

#include <errno.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "proctree.h"

static volatile pid_t installed_in, expected_parent;
static volatile uint64_t own_tag;

static void install(int signum, void (*handler)(int, siginfo_t *, void *)) {
    struct sigaction action = {.sa_sigaction = handler, .sa_flags = SA_RESTART | SA_SIGINFO};
    sigaction(signum, &action, NULL);
}

bool signal_has_handler(int signum) {
    struct sigaction action;
    if (sigaction(signum, NULL, &action) != 0) return false;
    return action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
}

/* SIG_IGN would be inherited by forks and through exec. Checking the pid here, and not in an
 * at-fork hook, leaves no instant in which a fresh fork loses a signal. */
static void react(int signum, pid_t sender) {
    int saved = errno;
    if (getpid() != installed_in) {
        signal(signum, SIG_DFL);
        raise(signum);
    } else if (expected_parent && getppid() != expected_parent) {
        prctl(PR_SET_CHILD_SUBREAPER, 1L, 0L, 0L, 0L);
        proctree_kill_descendants(installed_in);
        if (own_tag) proctree_kill_members(0, own_tag, 1); /* the orphans that the parent had adopted */
        while (waitpid(-1, NULL, WNOHANG) > 0) continue;
        kill(installed_in, SIGKILL);
    } else if (signum == SIGTERM && expected_parent && sender == expected_parent) {
        kill(installed_in, SIGKILL);
    }
    errno = saved;
}

static void survive(int signum, siginfo_t *info, void *context) {
    (void)context;
    react(signum, info && info->si_code == SI_USER ? info->si_pid : 0);
}

void signal_survive(int signum) {
    if (installed_in != getpid()) expected_parent = 0;
    installed_in = getpid();
    install(signum, survive);
}

/* SIGCONT is the one signal that also reaches a stopped process. The kernel sends SIGHUP with it
 * when the parent's death orphans a stopped group. */
void signal_die_with_parent(pid_t parent, uint64_t tag) {
    signal_survive(SIGCONT);
    signal_survive(SIGHUP);
    own_tag = tag;
    expected_parent = parent;
    prctl(PR_SET_PDEATHSIG, SIGCONT);
    react(SIGCONT, 0);
}
