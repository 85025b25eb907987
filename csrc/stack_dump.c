/* Answers a signal with the stacks of all Python threads, and cannot harm the process that is asked.
 *
 * A thread that is stuck in C may hold the GIL, so the stacks are read without it. Frames can then be freed
 * under the reader, and the thread that took the signal may be halfway through a call. So the reader is a
 * process of its own: when it crashes, nothing else does, and another tries again.
 *
 * It shares our memory, which costs nothing however large that is. That takes Python's own dump function,
 * which 3.13 hides. There it calls faulthandler's handler, in a copy of our memory, since a crash would leave
 * that handler's lock taken.
 *
 * dump.py loads this file with ctypes. It links to nothing of Python, so one build serves every Python of a job.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <sys/wait.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))

enum { TRIES = 20, READER_STACK_BYTES = 1 << 16, READER_TIMEOUT_S = 2 };

static const char *(*dump_threads)(int fd, void *interpreter, void *current_thread);
static void (*faulthandlers)(int);
static int answer_fd, dump_signal;

static void install(int signum, void (*handler)(int)) {
    struct sigaction action = {.sa_handler = handler, .sa_flags = SA_RESTART};
    sigfillset(&action.sa_mask);
    sigaction(signum, &action, NULL);
}

static void give_up(int signum) { _exit(signum); }

/* The reader has its own handlers. It exits on a crash, since a core dump can end all that share the memory. */
static int read_stacks(void *unused) {
    (void)unused;
    static const int fatal[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT, SIGALRM};
    sigset_t blocked;
    sigfillset(&blocked);
    for (unsigned i = 0; i < sizeof fatal / sizeof *fatal; i++) {
        install(fatal[i], give_up);
        sigdelset(&blocked, fatal[i]);
    }
    sigprocmask(SIG_SETMASK, &blocked, NULL);
    alarm(READER_TIMEOUT_S);
    if (dump_threads) dump_threads(answer_fd, NULL, NULL);
    else faulthandlers(dump_signal);
    return 0;
}

/* The reader sends no SIGCHLD and is hidden from wait(), so the program never learns of it. */
static bool reader_crashed(void) {
    _Alignas(16) char stack[READER_STACK_BYTES];
    int status = 0, flags = CLONE_VFORK | CLONE_FILES | (dump_threads ? CLONE_VM : 0);
    pid_t reader = clone(read_stacks, stack + sizeof stack, flags, NULL);
    if (reader < 0 || waitpid(reader, &status, __WCLONE) < 0) return false;
    return WIFEXITED(status) && WEXITSTATUS(status) != 0 && WEXITSTATUS(status) != SIGALRM;
}

/* An answer begins with a newline and ends with a NUL. stacks.py waits for those. */
static void answer(int signum) {
    int saved = errno;
    for (int i = 0; i < TRIES; i++) {
        if (ftruncate(answer_fd, 0) < 0 || write(answer_fd, "\n", 1) < 0 || !reader_crashed()) break;
    }
    ssize_t ignored = write(answer_fd, "", 1);
    (void)ignored;
    if (signum != dump_signal) raise(SIGSTOP);
    errno = saved;
}

/* Takes the place of faulthandler, which has just been registered for `signum` and `fd`. */
EXPORTED void stack_dump_arm(int fd, int signum, int signum_that_stops) {
    struct sigaction theirs;
    sigaction(signum, NULL, &theirs);
    if (theirs.sa_handler != answer) faulthandlers = theirs.sa_handler;
    dump_threads = dlsym(RTLD_DEFAULT, "_Py_DumpTracebackThreads");
    answer_fd = fd;
    dump_signal = signum;
    install(signum, answer);
    install(signum_that_stops, answer);
}
