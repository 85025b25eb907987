/* The trainer's handle on a worker group's supervisor, and the layout of the table that they share. */
#ifndef SLAB_SUPERVISOR_HANDLE_H
#define SLAB_SUPERVISOR_HANDLE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

/* The table is rows of 64-bit words: a header, then one row for each worker. See workers/worker_table.py. */
enum { TABLE_ROW = 32, WORKER_STOP = 4 };
enum { TABLE_CLOSING = 2, TABLE_BOOTING = 3, TABLE_CLEAN = 4, TABLE_EXITING = 6, TABLE_INTERRUPTED = 7 };
enum { CLOSING_GRACEFULLY = 1, CLOSING_NOW = 2 };
enum { ALL_ENDED = 1, NEED_NOT_WAIT = 2 }; /* of TABLE_CLEAN */

typedef struct supervisor_handle {
    struct supervisor_handle *next;
    pid_t owner, supervisor; /* supervisor is 0 when there is none to reap */
    uint64_t supervisor_started;
    int control, child_control, pidfd, events; /* events: an epoll over control and pidfd */
    int workers, fd_count;
    int *fds; /* each worker's channel, then whatever else the group keeps open; -1 where closed */
    volatile int64_t *table; /* needs no fence: a signal, a shutdown or an exit lies between store and load */
    int64_t grace_ms; /* for each worker */
    int64_t began_ms;
    uint64_t first_tag; /* worker N and all that it starts have the tag first_tag + N. See proctree.h. */
} supervisor_handle;

/* These return -1 and set errno on failure. */
int handle_open_control(supervisor_handle *h);
int handle_attach(supervisor_handle *h, pid_t supervisor);
int handle_open_channel(supervisor_handle *h, int index, const char *request, size_t length);
int handle_keep(supervisor_handle *h, int fd); /* takes fd over, also on failure */

bool handle_supervisor_ended(const supervisor_handle *h);

/* Ending has two steps, so that several groups can end at once. A signal cuts the grace short. On return
 * from the second no worker is left, unless SIGKILL cannot end it. What a cleanly ended worker started may be,
 * and then the supervisor stays to keep it: see workers/keeper.py. It is then reaped in the background. */
void handle_begin_end(supervisor_handle *h, bool is_exiting);
void handle_finish_end(supervisor_handle *h, int64_t began_ms);

void handle_close_fds(supervisor_handle *h);

/* One packet, with a descriptor if fd >= 0. */
ssize_t packet_send(int socket, const char *data, size_t length, int fd, bool wait);
ssize_t packet_receive(int socket, char *data, size_t capacity, int *fd, bool peek);

#endif
