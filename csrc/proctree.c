#define _GNU_SOURCE
#include "proctree.h"

#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif

bool proctree_fallbacks;

typedef struct {
    pid_t *pids;
    int count, capacity;
} pid_list;

static bool contains(const pid_list *list, pid_t pid) {
    for (int i = 0; i < list->count; i++)
        if (list->pids[i] == pid) return true;
    return false;
}

static void add(pid_list *list, pid_t pid) {
    if (pid > 0 && list->count < list->capacity) list->pids[list->count++] = pid;
}

/* snprintf is not async-signal-safe. */
static char *join(char *out, const char *before, pid_t pid, const char *after) {
    char digits[12], *end = stpcpy(out, before);
    int length = 0;
    do digits[length++] = (char)('0' + pid % 10);
    while ((pid /= 10) > 0);
    while (length > 0) *end++ = digits[--length];
    strcpy(end, after);
    return out;
}

static uint64_t number_at(const char *text) {
    uint64_t value = 0;
    while (*text >= '0' && *text <= '9') value = value * 10 + (uint64_t)(*text++ - '0');
    return value;
}

/* The numbered entries of a folder, read without opendir, which allocates. */
typedef struct {
    int fd;
    long length, offset;
    _Alignas(8) char entries[2048];
} folder;

static bool folder_open(folder *f, const char *path) {
    f->length = f->offset = 0;
    return (f->fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) >= 0;
}

/* Returns 0 at the end, having closed the folder. */
static pid_t folder_next(folder *f) {
    enum { LENGTH_AT = 16, NAME_AT = 19 }; /* in struct linux_dirent64 */
    for (;;) {
        if (f->offset >= f->length) {
            f->offset = 0;
            if ((f->length = syscall(SYS_getdents64, f->fd, f->entries, sizeof f->entries)) <= 0) break;
        }
        const char *entry = f->entries + f->offset;
        unsigned short length;
        memcpy(&length, entry + LENGTH_AT, sizeof length);
        f->offset += length;
        pid_t pid = (pid_t)number_at(entry + NAME_AT);
        if (pid > 0) return pid;
    }
    close(f->fd);
    return 0;
}

static bool read_text(pid_t pid, const char *file, char *text, size_t capacity) {
    char path[48];
    int fd = pid > 0 ? open(join(path, "/proc/", pid, file), O_RDONLY | O_CLOEXEC) : -1;
    if (fd < 0) return false;
    ssize_t length = read(fd, text, capacity - 1);
    close(fd);
    if (length > 0) text[length] = '\0';
    return length > 0;
}

bool proc_read(pid_t pid, proc_stat *stat) {
    char text[1024];
    if (!read_text(pid, "/stat", text, sizeof text)) return false;
    const char *at = strrchr(text, ')'); /* the name before it may hold anything */
    for (int field = 3; at && (at = strchr(at, ' ')); field++) {
        at++;
        if (field == 3) stat->state = *at;
        if (field == 4) stat->parent = (pid_t)number_at(at);
        if (field == 6) stat->session = (pid_t)number_at(at);
        if (field == 20) stat->threads = (long)number_at(at);
        if (field == 22) return stat->started = number_at(at), true;
    }
    return false;
}

static bool shows_limits(void) { return access("/proc/self/limits", R_OK) == 0; }

/* Through prlimit only where there is no other way: it is refused for a process that has changed its user. */
uint64_t proc_tag(pid_t pid) {
    static const char LABEL[] = "Max file locks";
    char text[2048];
    struct rlimit limit;
    if (read_text(pid, "/limits", text, sizeof text)) {
        const char *at = strstr(text, LABEL);
        return at ? number_at(at + sizeof LABEL - 1 + strspn(at + sizeof LABEL - 1, " ")) : 0;
    }
    if (pid <= 0 || shows_limits() || prlimit(pid, RLIMIT_RSS, NULL, &limit) != 0) return 0;
    return limit.rlim_cur == RLIM_INFINITY ? 0 : limit.rlim_cur;
}

bool proc_set_tag(uint64_t tag) {
    struct rlimit limit;
    int resource = shows_limits() ? RLIMIT_LOCKS : RLIMIT_RSS;
    if (getrlimit(resource, &limit) != 0) return false;
    limit.rlim_cur = tag;
    return setrlimit(resource, &limit) == 0 && proc_tag(getpid()) == tag;
}

/* A process whose first thread has ended shows as a zombie while its other threads run. */
static bool running(const proc_stat *stat) {
    return (stat->state != 'Z' && stat->state != 'X') || stat->threads > 1;
}

int proc_pidfd(pid_t pid) { return proctree_fallbacks ? -1 : (int)syscall(SYS_pidfd_open, pid, 0); }

int64_t proc_now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static void add_children(pid_list *list, pid_t parent) {
    char path[48], text[512];
    folder tasks;
    if (!folder_open(&tasks, join(path, "/proc/", parent, "/task"))) return;
    for (pid_t task; (task = folder_next(&tasks));) {
        int fd = openat(tasks.fd, join(path, "", task, "/children"), O_RDONLY | O_CLOEXEC);
        if (fd < 0) continue;
        pid_t child = 0;
        for (ssize_t length; (length = read(fd, text, sizeof text)) > 0;)
            for (ssize_t i = 0; i < length; i++) {
                if (text[i] == ' ') add(list, child);
                child = text[i] == ' ' ? 0 : child * 10 + (text[i] - '0');
            }
        close(fd);
    }
}

static void add_by_scanning(pid_list *list, pid_t root, bool deep) {
    int before;
    do { /* pids wrap around, so a child can come before its parent */
        folder all;
        proc_stat stat;
        before = list->count;
        if (!folder_open(&all, "/proc")) return;
        for (pid_t pid; (pid = folder_next(&all));)
            if (!contains(list, pid) && proc_read(pid, &stat) &&
                (stat.parent == root || (deep && contains(list, stat.parent))))
                add(list, pid);
    } while (deep && list->count > before);
}

int proctree_list(pid_t root, bool deep, pid_t *found, int capacity) {
    pid_list list = {found, 0, capacity};
    if (root <= 0) return 0;
    if (proctree_fallbacks || access("/proc/thread-self/children", R_OK) != 0) {
        add_by_scanning(&list, root, deep);
    } else {
        add_children(&list, root);
        for (int i = 0; deep && i < list.count; i++) add_children(&list, found[i]);
    }
    return list.count;
}

static int kill_descendants_once(pid_t root) {
    pid_t found[PROCTREE_MAX];
    proc_stat stat;
    int alive = 0, count = proctree_list(root, true, found, PROCTREE_MAX);
    for (int i = 0; i < count; i++)
        if (proc_read(found[i], &stat) && running(&stat)) alive += kill(found[i], SIGKILL) == 0;
    return alive;
}

static void nap(void) { nanosleep(&(struct timespec){0, 1000000}, NULL); }

void proctree_kill_descendants(pid_t root) {
    int64_t deadline = proc_now_ms() + PROCTREE_KILL_TIMEOUT_MS;
    /* A walk can miss a process that changes parent under it, so it takes two empty ones. */
    for (int empty = 0; empty < 2 && proc_now_ms() < deadline;) {
        empty = kill_descendants_once(root) ? 0 : empty + 1;
        if (!empty) nap();
    }
}

void proctree_kill_members(pid_t session, uint64_t first_tag, int tags) {
    int64_t deadline = proc_now_ms() + PROCTREE_KILL_TIMEOUT_MS;
    pid_t self = getpid();
    if (session <= 1 || session == getsid(0)) session = -1;
    if (!first_tag) tags = 0;
    /* A scan can miss a process that is forked under it, so it takes two empty ones. */
    for (int empty = 0; empty < 2 && proc_now_ms() < deadline;) {
        folder all;
        proc_stat stat;
        if (!folder_open(&all, "/proc")) return;
        empty++;
        for (pid_t pid; (pid = folder_next(&all));) {
            if (pid == self || !proc_read(pid, &stat) || !stat.session) continue; /* a kernel thread */
            if (stat.session != session && proc_tag(pid) - first_tag >= (uint64_t)tags) continue;
            if (!running(&stat)) {
                waitpid(pid, NULL, WNOHANG); /* it is ours if we are a container's first process */
                continue;
            }
            empty = 0;
            /* A member dies last: until then, what it started can be found below it. */
            kill(pid, SIGSTOP);
            bool late = proc_now_ms() > deadline - PROCTREE_KILL_TIMEOUT_MS / 2;
            if (kill_descendants_once(pid) == 0 || late) kill(pid, SIGKILL);
        }
        if (!empty) nap();
    }
}
