/* Finding and killing trees of processes. Everything here is async-signal-safe. */
#ifndef SLAB_PROCTREE_H
#define SLAB_PROCTREE_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* Large enough for any real job. A kill works in passes, so it also clears a larger tree. */
#define PROCTREE_MAX 8192

/* SIGKILL takes milliseconds. A process that is still there after this is stuck in the kernel. */
#define PROCTREE_KILL_TIMEOUT_MS 1000

/* Behave as on a kernel with neither pidfd_open nor /proc/PID/task/TID/children. */
extern bool proctree_fallbacks;

typedef struct {
    char state;
    pid_t parent, session;
    long threads;
    uint64_t started; /* clock ticks after boot: with the pid, this names a process for good */
} proc_stat;

bool proc_read(pid_t pid, proc_stat *stat);
int proc_pidfd(pid_t pid); /* -1 where the kernel or a sandbox refuses */
int64_t proc_now_ms(void);

/* A tag marks a process and all that it ever starts, whatever parent or session those end up with. It is
 * the soft RLIMIT_LOCKS, which fork and exec keep, anyone can read, and Linux does not enforce.
 * A sandbox without /proc/PID/limits may not let that be set, so there it is RLIMIT_RSS, which is as idle.
 * Setting it fails under a lower hard limit. 0 is no tag. */
bool proc_set_tag(uint64_t tag);
uint64_t proc_tag(pid_t pid);

/* Lists root's children, or with `deep` all its descendants, parents first. Zombies count. */
int proctree_list(pid_t root, bool deep, pid_t *found, int capacity);

/* Kills root's descendants, and waits until they are dead or the timeout ends. Root should be a
 * subreaper, or else a process forked during the walk can slip out of the tree. */
void proctree_kill_descendants(pid_t root);

/* For when a supervisor cannot: kills every other process that is in the session (0 for none) or has one
 * of the `tags` tags from `first_tag` on, with all that it started. */
void proctree_kill_members(pid_t session, uint64_t first_tag, int tags);

#endif
