/* The trainer's hold on a crew's supervisor, and the layout of the board that they share. */
#ifndef SLAB_TETHER_H
#define SLAB_TETHER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

/* The board is rows of 64-bit words: a header, then one row for each seat. See workers/board.py. */
enum { BOARD_ROW = 32, BOARD_CLOSING = 2, BOARD_BOOTING = 3, BOARD_CLEAN = 4, SEAT_STOP = 4 };
enum { CLOSING_GENTLY = 1, CLOSING_NOW = 2 };

typedef struct tether {
    struct tether *next;
    pid_t owner, supervisor; /* supervisor is 0 when there is none to reap */
    uint64_t supervisor_started;
    int control, far_control, pidfd, events; /* events: an epoll over control and pidfd */
    int seats, fd_count;
    int *fds; /* each seat's channel, then whatever else the crew keeps open; -1 where closed */
    volatile int64_t *board;
    int64_t grace_ms;
    uint64_t first_tag; /* worker N and all that it starts have the tag first_tag + N. See proctree.h. */
} tether;

/* These return -1 and set errno on failure. */
int tether_open_control(tether *t);
int tether_attach(tether *t, pid_t supervisor);
int tether_open_channel(tether *t, int seat, const char *order, size_t length);
int tether_keep(tether *t, int fd); /* takes fd over, also on failure */

bool tether_supervisor_ended(const tether *t);

/* Ending has two steps, so that several crews can share one grace. A signal cuts the grace short.
 * On return from the second no process of the crew is left, unless SIGKILL cannot end it. */
void tether_begin_end(tether *t);
void tether_finish_end(tether *t, int64_t began_ms);

void tether_close_fds(tether *t);

/* One packet, with a descriptor if fd >= 0. */
ssize_t packet_send(int socket, const char *data, size_t length, int fd, bool wait);
ssize_t packet_receive(int socket, char *data, size_t capacity, int *fd, bool peek);

#endif
