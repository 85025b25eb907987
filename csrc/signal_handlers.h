/* Signal handling that has to work with no interpreter: while C code holds the GIL, or in a fork. */
#ifndef SLAB_SIGGUARD_H
#define SLAB_SIGGUARD_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

bool sigguard_has_handler(int signum);

/* This process carries on through the signal. Its forks, and programs that it runs, do not. */
void sigguard_carry_on(int signum);

/* When `parent` is no longer the parent, kill all descendants, all that has the tag (0 for none), and
 * then this process. */
void sigguard_die_with(pid_t parent, uint64_t tag);

/* The signal stops this process. faulthandler chains to this, to stop right after a dump. */
void sigguard_stop_on(int signum);

#endif
