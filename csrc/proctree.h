/* Finding and killing trees of processes. Everything here is async-signal-safe. */
#ifndef SLAB_PROCTREE_H
#define SLAB_PROCTREE_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* Large enough for any real job. A kill works in passes, so it also clears a larger tree. */
#define PROCTREE_MAX 8192

/* SIGKILL takes milliseconds. A process that is still there after this is stuck in the kernel. */
#define PROCTREE_PATIENCE_MS 1000

/* Behave as on a kernel with neither pidfd_open nor /proc/PID/task/TID/children. */
extern bool proctree_fallbacks;

typedef struct {
    char state;
    pid_t parent, session;
    long threads;
    uint64_t started; /* clock ticks after boot: with the pid, this names a process for good */
} proc_facts;

bool proc_read(pid_t pid, proc_facts *facts);
int proc_pidfd(pid_t pid); /* -1 where the kernel or a sandbox refuses */
int64_t proc_now_ms(void);

/* Lists root's children, or with `deep` all its descendants, parents first. Zombies count. */
int proctree_list(pid_t root, bool deep, pid_t *found, int capacity);

/* Kills root's descendants, and waits until they are dead or patience runs out. Root should be a
 * subreaper, or else a process forked during the walk can slip out of the tree. */
void proctree_kill_descendants(pid_t root);

/* Kills every member of a session with all that it started, for when their supervisor cannot. */
void proctree_kill_session(pid_t session);

#endif
