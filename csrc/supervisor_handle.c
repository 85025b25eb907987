#define _GNU_SOURCE
#include "tether.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "proctree.h"

typedef union {
    struct cmsghdr header;
    char space[CMSG_SPACE(sizeof(int))];
} one_fd;

ssize_t packet_send(int socket, const char *data, size_t length, int fd, bool wait) {
    one_fd rights = {{.cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    struct iovec body = {(void *)data, length};
    struct msghdr message = {.msg_iov = &body, .msg_iovlen = 1};
    if (fd >= 0) {
        memcpy(CMSG_DATA(&rights.header), &fd, sizeof fd);
        message.msg_control = &rights;
        message.msg_controllen = sizeof rights;
    }
    ssize_t sent;
    do sent = sendmsg(socket, &message, MSG_NOSIGNAL | (wait ? 0 : MSG_DONTWAIT));
    while (sent < 0 && errno == EINTR);
    return sent;
}

ssize_t packet_receive(int socket, char *data, size_t capacity, int *fd, bool peek) {
    one_fd rights;
    struct iovec body = {data, capacity};
    struct msghdr message = {
        .msg_iov = &body, .msg_iovlen = 1, .msg_control = &rights, .msg_controllen = sizeof rights};
    ssize_t length;
    /* A peer that died with packets unread gives one ECONNRESET, ahead of what it had sent. */
    do length = recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC | (peek ? MSG_PEEK : 0));
    while (length < 0 && errno == ECONNRESET);
    *fd = -1;
    if (length > 0 && CMSG_FIRSTHDR(&message) && rights.header.cmsg_len == CMSG_LEN(sizeof *fd))
        memcpy(fd, CMSG_DATA(&rights.header), sizeof *fd);
    return length;
}

static void drop(int *fd) {
    int saved = errno;
    if (*fd >= 0) close(*fd);
    *fd = -1;
    errno = saved;
}

static int watch(tether *t, int fd) {
    return epoll_ctl(t->events, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN});
}

/* Closing alone would leave it in the epoll set for as long as a fork holds a copy. */
static void unwatch(tether *t, int *fd) {
    if (*fd >= 0) epoll_ctl(t->events, EPOLL_CTL_DEL, *fd, NULL);
    drop(fd);
}

int tether_open_control(tether *t) {
    int ends[2];
    if (t->events < 0 && (t->events = epoll_create1(EPOLL_CLOEXEC)) < 0) return -1;
    unwatch(t, &t->control);
    drop(&t->far_control);
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0) return -1;
    t->control = ends[0];
    t->far_control = ends[1];
    t->board[BOARD_CLOSING] = t->board[BOARD_CLEAN] = 0;
    return watch(t, t->control);
}

int tether_attach(tether *t, pid_t supervisor) {
    proc_facts facts = {0};
    t->supervisor = supervisor;
    drop(&t->far_control);
    if ((t->pidfd = proc_pidfd(supervisor)) >= 0) return watch(t, t->pidfd);
    proc_read(supervisor, &facts);
    t->supervisor_started = facts.started;
    return 0;
}

int tether_open_channel(tether *t, int seat, const char *order, size_t length) {
    int ends[2];
    drop(&t->fds[seat]);
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0) return -1;
    t->fds[seat] = ends[0];
    /* A dead supervisor is no error here: the next look at the events reports it. */
    bool sent = packet_send(t->control, order, length, ends[1], true) >= 0;
    drop(&ends[1]);
    return sent || errno == EPIPE || errno == ECONNRESET ? 0 : -1;
}

int tether_keep(tether *t, int fd) {
    int *grown = fd < 0 ? NULL : realloc(t->fds, sizeof(int) * (size_t)(t->fd_count + 1));
    if (!grown) return drop(&fd), -1;
    t->fds = grown;
    return t->fds[t->fd_count++] = fd;
}

/* The program may reap our child itself, or ignore SIGCHLD, and then the pid can be reused. */
bool tether_supervisor_ended(const tether *t) {
    proc_facts facts;
    if (!t->supervisor) return true;
    if (t->pidfd >= 0) return poll(&(struct pollfd){t->pidfd, POLLIN, 0}, 1, 0) > 0;
    return !proc_read(t->supervisor, &facts) || facts.started != t->supervisor_started ||
           (facts.state == 'Z' && facts.threads <= 1);
}

static void signal_supervisor(const tether *t, int signum) {
    if (!tether_supervisor_ended(t)) kill(t->supervisor, signum);
}

static bool await_supervisor(const tether *t, int64_t deadline_ms, bool until_signal) {
    /* These come by themselves, and do not mean that someone is waiting. */
    static const int ROUTINE[] = {SIGCHLD, SIGWINCH, SIGPROF, SIGVTALRM, SIGURG, SIGCONT, SIGIO};
    sigset_t mask;
    pthread_sigmask(SIG_SETMASK, NULL, &mask);
    for (size_t i = 0; i < sizeof ROUTINE / sizeof *ROUTINE; i++) sigaddset(&mask, ROUTINE[i]);
    /* Without a pidfd the socket hangs up just before the end, unless a fork holds its far side. */
    struct pollfd end = {t->pidfd >= 0 ? t->pidfd : t->control, t->pidfd >= 0 ? POLLIN : POLLRDHUP, 0};
    while (!tether_supervisor_ended(t)) {
        int64_t left = deadline_ms - proc_now_ms(), longest = end.fd < 0 ? 1 : 50;
        if (left <= 0) return false;
        if (t->pidfd < 0 && left > longest) left = longest;
        int ready = ppoll(&end, 1, &(struct timespec){left / 1000, left % 1000 * 1000000}, &mask);
        if (ready < 0 && until_signal) return false;
        if (ready > 0 && t->pidfd < 0) end.fd = -1;
    }
    return true;
}

void tether_begin_end(tether *t) {
    if (!t->supervisor) return;
    t->board[BOARD_CLOSING] = CLOSING_GENTLY;
    for (int seat = 0; seat < t->seats; seat++) t->board[(seat + 1) * BOARD_ROW + SEAT_STOP] = 1;
    /* Unlike close, shutdown is seen by the peer even while a fork holds the descriptor. */
    shutdown(t->control, SHUT_WR);
    for (int seat = 0; seat < t->seats; seat++)
        if (t->fds[seat] >= 0) shutdown(t->fds[seat], SHUT_RDWR);
    signal_supervisor(t, t->board[BOARD_BOOTING] ? SIGKILL : SIGCONT);
}

void tether_finish_end(tether *t, int64_t began_ms) {
    proc_facts facts;
    if (!t->supervisor) return;
    if (!await_supervisor(t, began_ms + t->grace_ms, true)) {
        t->board[BOARD_CLOSING] = CLOSING_NOW;
        signal_supervisor(t, SIGCONT);
        if (!await_supervisor(t, proc_now_ms() + 2 * PROCTREE_PATIENCE_MS, false)) {
            proctree_kill_descendants(t->supervisor);
            signal_supervisor(t, SIGKILL);
            await_supervisor(t, proc_now_ms() + PROCTREE_PATIENCE_MS, false);
        }
    }
    siginfo_t ignored;
    enum { BY_PIDFD = 3 };
    if (t->pidfd >= 0) {
        if (waitid((idtype_t)BY_PIDFD, (id_t)t->pidfd, &ignored, WEXITED | WNOHANG) < 0 && errno != ECHILD)
            waitpid(t->supervisor, NULL, WNOHANG);
    } else if (proc_read(t->supervisor, &facts) && facts.started == t->supervisor_started) {
        waitpid(t->supervisor, NULL, WNOHANG);
    }
    /* A pid is not reused while its session has members. So if it is in use, none is left. */
    if (!t->board[BOARD_CLEAN])
        proctree_kill_members(proc_read(t->supervisor, &facts) ? 0 : t->supervisor, t->first_tag, t->seats);
    t->supervisor = 0;
    unwatch(t, &t->pidfd);
    unwatch(t, &t->control);
}

void tether_close_fds(tether *t) {
    drop(&t->control);
    drop(&t->far_control);
    drop(&t->pidfd);
    drop(&t->events);
    for (int i = 0; i < t->fd_count; i++) drop(&t->fds[i]);
}
