# distutils: sources = csrc/interrupts.c csrc/proctree.c csrc/signal_handlers.c csrc/supervisor_handle.c
"""Linux calls that Python lacks, and a worker group's teardown, which must run no Python code."""

import os

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.exc cimport PyErr_SetFromErrno
from libc.errno cimport EAGAIN, errno
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy
from posix.fcntl cimport fcntl
from posix.mman cimport (
    MAP_ANONYMOUS, MAP_FAILED, MAP_FIXED, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE, mmap, munmap,
)
from posix.signal cimport SIG_SETMASK, sigaddset, sigemptyset, sigfillset, sigset_t
from posix.unistd cimport _exit, fork, ftruncate, getpid

cdef extern from "Python.h":
    void PyOS_BeforeFork()
    void PyOS_AfterFork_Parent()
    void PyOS_AfterFork_Child()
    int PyGC_Disable()
    int PyGC_Enable()

cdef extern from * nogil:
    """
    #include <sys/prctl.h>
    #include <sys/signalfd.h>
    #include <sys/syscall.h>
    """
    enum: PR_SET_CHILD_SUBREAPER, PR_SET_PDEATHSIG, SFD_CLOEXEC, SFD_NONBLOCK, SYS_tgkill, SYS_memfd_create
    enum: F_DUPFD_CLOEXEC, NSIG
    enum: SEQUENTIAL "__ATOMIC_SEQ_CST"
    void atomic_fence "__atomic_thread_fence"(int order)
    int prctl(int option, ...)
    int signalfd(int fd, const sigset_t *mask, int flags)
    long syscall(long number, ...)
    int pthread_sigmask(int how, const sigset_t *mask, sigset_t *old)

cdef extern from "interrupts.h" nogil:
    void interrupts_watch()

cdef extern from "proctree.h" nogil:
    enum: PROCTREE_MAX, PROCTREE_KILL_TIMEOUT_MS
    bint proctree_fallbacks
    ctypedef struct proc_stat:
        char state
        int parent, session
        long threads
        uint64_t started
    bint proc_read(int pid, proc_stat *stat)
    bint proc_set_tag(uint64_t tag)
    uint64_t proc_tag(int pid)
    int proc_pidfd(int pid)
    int64_t proc_now_ms()
    int proctree_list(int root, bint deep, int *found, int capacity)

cdef extern from "signal_handlers.h" nogil:
    bint signal_has_handler(int signum)
    void signal_survive(int signum)
    void signal_die_with_parent(int parent, uint64_t tag)

cdef extern from "supervisor_handle.h" nogil:
    ctypedef struct supervisor_handle:
        supervisor_handle *next
        int owner, supervisor, control, child_control, pidfd, events, workers, fd_count
        int *fds
        int64_t *table
        int64_t grace_ms, began_ms
        uint64_t first_tag
    int handle_open_control(supervisor_handle *h)
    int handle_attach(supervisor_handle *h, int supervisor)
    int handle_open_channel(supervisor_handle *h, int index, const char *request, size_t length)
    int handle_keep(supervisor_handle *h, int fd)
    bint handle_supervisor_ended(supervisor_handle *h)
    void handle_begin_end(supervisor_handle *h, bint is_exiting)
    void handle_finish_end(supervisor_handle *h, int64_t began_ms)
    void handle_close_fds(supervisor_handle *h)
    ssize_t packet_send(int socket, const char *data, size_t length, int fd, bint wait)
    ssize_t packet_receive(int socket, char *data, size_t capacity, int *fd, bint peek)

cdef enum:
    PACKET_BYTES = 65536

KILL_TIMEOUT_S = PROCTREE_KILL_TIMEOUT_MS / 1000
MAX_PACKET = PACKET_BYTES
proctree_fallbacks = os.environ.get("SLABWATCH_FALLBACKS") == "1"

cdef supervisor_handle *handles = NULL  # every open one, changed under the GIL


cdef long check(long result) except -1:
    if result < 0:
        PyErr_SetFromErrno(OSError)
    return result


def memory_fence():
    atomic_fence(SEQUENTIAL)


def become_subreaper():
    return prctl(PR_SET_CHILD_SUBREAPER, 1L, 0L, 0L, 0L) == 0


def signal_on_parent_death(long signum):
    return prctl(PR_SET_PDEATHSIG, signum, 0L, 0L, 0L) == 0


def open_pidfd(int pid):
    return proc_pidfd(pid)


def open_signalfd(signals):
    cdef sigset_t mask
    sigemptyset(&mask)
    for signum in signals:
        sigaddset(&mask, signum)
    return check(signalfd(-1, &mask, SFD_CLOEXEC | SFD_NONBLOCK))


def signal_main_thread(int pid, int signum):
    check(syscall(SYS_tgkill, pid, pid, signum))


def read_stat(int pid):
    cdef proc_stat found
    if not proc_read(pid, &found):
        return None
    return chr(found.state), found.parent, found.session, found.threads, found.started


def set_tag(uint64_t tag):
    return proc_set_tag(tag)


def tag_of(int pid):
    return proc_tag(pid)


def descendants(int root, bint deep=True):
    cdef int found[PROCTREE_MAX]
    return [found[i] for i in range(proctree_list(root, deep, found, PROCTREE_MAX))]


def handled_signals():
    return [signum for signum in range(1, NSIG) if signal_has_handler(signum)]


def survive_signal(int signum):
    signal_survive(signum)


def die_with_parent(int parent, uint64_t tag=0):
    signal_die_with_parent(parent, tag)


def send(int socket, bytes packet, bint wait):
    check(packet_send(socket, packet, len(packet), -1, wait))


def receive(int socket, bint peek=False):
    cdef char data[PACKET_BYTES]
    cdef int fd
    cdef ssize_t length = packet_receive(socket, data, PACKET_BYTES, &fd, peek)
    if length < 0 and errno == EAGAIN:
        return None
    return data[:check(length)], fd


cdef class Mapping:
    """Shared memory that, unlike mmap.mmap, keeps no descriptor and can be let go under its views."""

    cdef char *start
    cdef size_t size

    def __cinit__(self, int fd, size_t size):
        cdef void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
        check(-1 if start == MAP_FAILED else 0)
        self.start, self.size = <char *>start, size

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, self.start, self.size, 0, flags)

    cdef void retire(self) noexcept:
        """Turns it into private memory with the same contents."""
        cdef bytes contents = self.start[:self.size]
        cdef int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS
        if mmap(self.start, self.size, PROT_READ | PROT_WRITE, flags, -1, 0) != MAP_FAILED:
            memcpy(self.start, <char *>contents, self.size)

    def __dealloc__(self):
        if self.start:
            munmap(self.start, self.size)


@cython.no_gc
cdef class SupervisorHandle:
    """Owns a group's supervisor and descriptors from the instant they exist, so Ctrl-C can leak none."""

    cdef supervisor_handle h
    cdef readonly Mapping table
    cdef readonly int table_fd
    cdef bint listed

    def __cinit__(self, int workers, bytes table_name, size_t table_bytes, double grace, uint64_t first_tag):
        global handles
        interrupts_watch()
        self.h.first_tag, self.h.began_ms = first_tag, proc_now_ms()
        self.h.owner, self.h.grace_ms = getpid(), <int64_t>(min(grace, 1e9) * 1000)
        self.h.control = self.h.child_control = self.h.pidfd = self.h.events = -1
        self.h.next, handles, self.listed = handles, &self.h, True
        self.h.fds = <int *>malloc(workers * sizeof(int))
        if not self.h.fds:
            raise MemoryError
        for index in range(workers):
            self.h.fds[index] = -1
        self.h.workers = self.h.fd_count = workers
        self.table_fd = self.new_memfd(table_name)
        check(ftruncate(self.table_fd, table_bytes))
        self.table = Mapping(self.table_fd, table_bytes)
        self.h.table = <int64_t *>self.table.start

    @property
    def usable(self):
        return self.listed and self.h.owner == getpid()

    @property
    def fds(self):
        return self.h.events, self.h.control, self.h.child_control

    @property
    def supervisor(self):
        return self.h.supervisor

    def channel(self, int index):
        if not 0 <= index < self.h.workers:
            raise IndexError(f"this group has no worker {index}")
        return self.h.fds[index]

    def new_memfd(self, bytes name):
        return check(handle_keep(&self.h, syscall(SYS_memfd_create, <char *>name, 1)))  # MFD_CLOEXEC

    def keep_copy(self, int fd):
        return check(handle_keep(&self.h, fcntl(fd, F_DUPFD_CLOEXEC, 3)))

    def open_control(self):
        check(handle_open_control(&self.h))

    def open_channel(self, int index, bytes request):
        self.channel(index)
        check(handle_open_channel(&self.h, index, request, len(request)))

    def launch(self, function, bint in_fork):
        cdef sigset_t everything, mask
        sigfillset(&everything)
        pthread_sigmask(SIG_SETMASK, &everything, &mask)  # the child starts with all signals blocked
        try:
            check(handle_attach(&self.h, self.fork_into(function) if in_fork else function()))
        finally:
            pthread_sigmask(SIG_SETMASK, &mask, NULL)

    cdef int fork_into(self, function) except -1:
        cdef int collecting = PyGC_Disable()  # a collection in the child would copy the whole heap
        PyOS_BeforeFork()
        cdef int pid = fork(), failure = errno
        if pid == 0:
            try:
                PyOS_AfterFork_Child()
                self.close_trainers_fds()
                function()
            finally:
                _exit(1)
        PyOS_AfterFork_Parent()
        if collecting:
            PyGC_Enable()
        if pid < 0:
            raise OSError(failure, f"cannot fork the supervisor: {os.strerror(failure)}")
        return pid

    cdef void close_trainers_fds(self) noexcept:
        self.h.child_control = self.h.fds[self.h.workers] = -1  # these two are now the supervisor's
        cdef supervisor_handle *each = handles
        while each:
            handle_close_fds(each)
            each = each.next

    def supervisor_ended(self):
        return handle_supervisor_ended(&self.h)

    def reap_supervisor(self):
        with nogil:
            handle_finish_end(&self.h, proc_now_ms())

    cdef void end(self) noexcept:
        global handles
        if not self.listed:
            return
        self.listed = False
        cdef supervisor_handle **link = &handles
        while link[0] != &self.h:
            link = &link[0].next
        link[0] = self.h.next
        if self.h.owner != getpid():
            return
        with nogil:
            handle_begin_end(&self.h, False)
            handle_finish_end(&self.h, proc_now_ms())
        handle_close_fds(&self.h)
        if self.table is not None:
            self.table.retire()

    def close(self):
        self.end()

    def __dealloc__(self):
        self.end()
        free(self.h.fds)


def end_all_groups():
    # Keeps the GIL, so that the list holds still, and the descriptors, which a daemon thread may use.
    cdef int64_t began = proc_now_ms()
    cdef supervisor_handle *each
    for finishing in (False, True):
        each = handles
        while each:
            if each.owner == getpid() and finishing:
                handle_finish_end(each, began)
                each.owner = 0
            elif each.owner == getpid():
                handle_begin_end(each, True)
            each = each.next
