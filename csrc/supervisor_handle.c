#define _GNU_SOURCE
#include "supervisor_handle.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "interrupts.h"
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

static int watch(supervisor_handle *h, int fd) {
    return epoll_ctl(h->events, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN});
}

/* Closing alone would leave it in the epoll set for as long as a fork holds a copy. */
static void unwatch(supervisor_handle *h, int *fd) {
    if (*fd >= 0) epoll_ctl(h->events, EPOLL_CTL_DEL, *fd, NULL);
    drop(fd);
}

int handle_open_control(supervisor_handle *h) {
    int ends[2];
    if (h->events < 0 && (h->events = epoll_create1(EPOLL_CLOEXEC)) < 0) return -1;
    unwatch(h, &h->control);
    drop(&h->child_control);
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0) return -1;
    h->control = ends[0];
    h->child_control = ends[1];
    h->table[TABLE_CLOSING] = h->table[TABLE_CLEAN] = 0;
    return watch(h, h->control);
}

int handle_attach(supervisor_handle *h, pid_t supervisor) {
    proc_stat stat = {0};
    h->supervisor = supervisor;
    drop(&h->child_control);
    if ((h->pidfd = proc_pidfd(supervisor)) >= 0) return watch(h, h->pidfd);
    proc_read(supervisor, &stat);
    h->supervisor_started = stat.started;
    return 0;
}

int handle_open_channel(supervisor_handle *h, int index, const char *request, size_t length) {
    int ends[2];
    drop(&h->fds[index]);
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0) return -1;
    h->fds[index] = ends[0];
    /* A dead supervisor is no error here: the next look at the events reports it. */
    bool sent = packet_send(h->control, request, length, ends[1], true) >= 0;
    drop(&ends[1]);
    return sent || errno == EPIPE || errno == ECONNRESET ? 0 : -1;
}

int handle_keep(supervisor_handle *h, int fd) {
    int *grown = fd < 0 ? NULL : realloc(h->fds, sizeof(int) * (size_t)(h->fd_count + 1));
    if (!grown) return drop(&fd), -1;
    h->fds = grown;
    return h->fds[h->fd_count++] = fd;
}

/* The program may reap our child itself, or ignore SIGCHLD, and then the pid can be reused. */
bool handle_supervisor_ended(const supervisor_handle *h) {
    proc_stat stat;
    if (!h->supervisor) return true;
    if (h->pidfd >= 0) return poll(&(struct pollfd){h->pidfd, POLLIN, 0}, 1, 0) > 0;
    return !proc_read(h->supervisor, &stat) || stat.started != h->supervisor_started ||
           (stat.state == 'Z' && stat.threads <= 1);
}

static void signal_supervisor(const supervisor_handle *h, int signum) {
    if (!handle_supervisor_ended(h)) kill(h->supervisor, signum);
}

static bool await_supervisor(const supervisor_handle *h, int64_t deadline_ms, bool until_signal) {
    /* These come by themselves, and do not mean that someone is waiting. */
    static const int ROUTINE[] = {SIGCHLD, SIGWINCH, SIGPROF, SIGVTALRM, SIGURG, SIGCONT, SIGIO};
    sigset_t mask;
    pthread_sigmask(SIG_SETMASK, NULL, &mask);
    for (size_t i = 0; i < sizeof ROUTINE / sizeof *ROUTINE; i++) sigaddset(&mask, ROUTINE[i]);
    /* The socket hangs up just before the end or the hand-over, unless a fork holds its far side. */
    struct pollfd ends[] = {{h->control, POLLRDHUP, 0}, {h->pidfd, POLLIN, 0}};
    while (!handle_supervisor_ended(h) && h->table[TABLE_CLEAN] != NEED_NOT_WAIT) {
        int64_t left = deadline_ms - proc_now_ms(), longest = ends[0].fd < 0 && h->pidfd < 0 ? 1 : 50;
        if (left <= 0) return false;
        int ready = ppoll(ends, 2, &(struct timespec){0, (left < longest ? left : longest) * 1000000}, &mask);
        if (ready < 0 && until_signal) return false;
        if (ready > 0 && ends[0].revents) ends[0].fd = -1;
    }
    return true;
}

static void *reap(void *child) {
    waitpid((pid_t)(intptr_t)child, NULL, 0);
    return NULL;
}

/* Nothing else of ours may ever run again, so a thread waits. It takes no signals, and ends with the child. */
static void reap_some_day(pid_t child) {
    pthread_t thread;
    sigset_t everything, mask;
    sigfillset(&everything);
    pthread_sigmask(SIG_SETMASK, &everything, &mask);
    if (pthread_create(&thread, NULL, reap, (void *)(intptr_t)child) == 0) pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &mask, NULL);
}

void handle_begin_end(supervisor_handle *h, bool is_exiting) {
    if (!h->supervisor) return;
    h->table[TABLE_EXITING] = is_exiting;
    enum { RECENT_MS = 10000 }; /* a program that closes later than this has gone on after its Ctrl-C */
    int64_t interrupted_ms = interrupts_latest_ms();
    h->table[TABLE_INTERRUPTED] = interrupted_ms > h->began_ms && proc_now_ms() - interrupted_ms < RECENT_MS;
    h->table[TABLE_CLOSING] = CLOSING_GRACEFULLY;
    for (int index = 0; index < h->workers; index++) h->table[(index + 1) * TABLE_ROW + WORKER_STOP] = 1;
    /* Unlike close, shutdown is seen by the peer even while a fork holds the descriptor. */
    shutdown(h->control, SHUT_WR);
    for (int index = 0; index < h->workers; index++)
        if (h->fds[index] >= 0) shutdown(h->fds[index], SHUT_RDWR);
    signal_supervisor(h, h->table[TABLE_BOOTING] ? SIGKILL : SIGCONT);
}

void handle_finish_end(supervisor_handle *h, int64_t began_ms) {
    proc_stat stat;
    if (!h->supervisor) return;
    /* The supervisor keeps the workers' deadlines: a grace for each, and one for their handlers of SIGTERM.
     * This one is for a supervisor that does not answer. */
    if (!await_supervisor(h, began_ms + h->grace_ms * (h->workers + 1) + PROCTREE_KILL_TIMEOUT_MS, true)) {
        h->table[TABLE_CLOSING] = CLOSING_NOW;
        signal_supervisor(h, SIGCONT);
        if (!await_supervisor(h, proc_now_ms() + 2 * PROCTREE_KILL_TIMEOUT_MS, false)) {
            proctree_kill_descendants(h->supervisor);
            signal_supervisor(h, SIGKILL);
            await_supervisor(h, proc_now_ms() + PROCTREE_KILL_TIMEOUT_MS, false);
        }
    }
    siginfo_t ignored;
    enum { BY_PIDFD = 3 };
    if (h->table[TABLE_CLEAN] == NEED_NOT_WAIT && !handle_supervisor_ended(h)) {
        reap_some_day(h->supervisor);
    } else if (h->pidfd >= 0) {
        if (waitid((idtype_t)BY_PIDFD, (id_t)h->pidfd, &ignored, WEXITED | WNOHANG) < 0 && errno != ECHILD)
            waitpid(h->supervisor, NULL, WNOHANG);
    } else if (proc_read(h->supervisor, &stat) && stat.started == h->supervisor_started) {
        waitpid(h->supervisor, NULL, WNOHANG);
    }
    /* A pid is not reused while its session has members. So if it is in use, none is left. */
    if (!h->table[TABLE_CLEAN])
        proctree_kill_members(proc_read(h->supervisor, &stat) ? 0 : h->supervisor, h->first_tag, h->workers);
    h->supervisor = 0;
    unwatch(h, &h->pidfd);
    unwatch(h, &h->control);
}

void handle_close_fds(supervisor_handle *h) {
    drop(&h->control);
    drop(&h->child_control);
    drop(&h->pidfd);
    drop(&h->events);
    for (int i = 0; i < h->fd_count; i++) drop(&h->fds[i]);
}
