/* Signal handling that has to work with no interpreter: while C code holds the GIL, or in a fork. */
#ifndef SLAB_SIGNAL_HANDLERS_H
#define SLAB_SIGNAL_HANDLERS_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

bool signal_has_handler(int signum);

/* This process survives the signal. Its forks, and programs that it runs, do not. */
void signal_survive(int signum);

/* When `parent` is no longer the parent, kill all descendants, all that has the tag (0 for none), and
 * then this process. From here on, a SIGTERM that `parent` itself sends is not survived. */
void signal_die_with_parent(pid_t parent, uint64_t tag);

#endif
