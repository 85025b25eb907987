# distutils: sources = csrc/proctree.c csrc/sigguard.c csrc/tether.c
"""Linux calls that Python lacks, and a crew's teardown, which must run no Python code."""

import os

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.exc cimport PyErr_SetFromErrno
from libc.errno cimport EAGAIN, errno
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport free, malloc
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
    int prctl(int option, ...)
    int signalfd(int fd, const sigset_t *mask, int flags)
    long syscall(long number, ...)
    int pthread_sigmask(int how, const sigset_t *mask, sigset_t *old)

cdef extern from "proctree.h" nogil:
    enum: PROCTREE_MAX, PROCTREE_PATIENCE_MS
    bint proctree_fallbacks
    ctypedef struct proc_facts:
        char state
        int parent, session
        long threads
        uint64_t started
    bint proc_read(int pid, proc_facts *facts)
    bint proc_set_tag(uint64_t tag)
    uint64_t proc_tag(int pid)
    int proc_pidfd(int pid)
    int64_t proc_now_ms()
    int proctree_list(int root, bint deep, int *found, int capacity)

cdef extern from "sigguard.h" nogil:
    bint sigguard_has_handler(int signum)
    void sigguard_carry_on(int signum)
    void sigguard_die_with(int parent, uint64_t tag)
    void sigguard_stop_on(int signum)

cdef extern from "tether.h" nogil:
    ctypedef struct tether:
        tether *next
        int owner, supervisor, control, far_control, pidfd, events, seats, fd_count
        int *fds
        int64_t *board
        int64_t grace_ms
        uint64_t first_tag
    int tether_open_control(tether *t)
    int tether_attach(tether *t, int supervisor)
    int tether_open_channel(tether *t, int seat, const char *order, size_t length)
    int tether_keep(tether *t, int fd)
    bint tether_supervisor_ended(tether *t)
    void tether_begin_end(tether *t)
    void tether_finish_end(tether *t, int64_t began_ms)
    void tether_close_fds(tether *t)
    ssize_t packet_send(int socket, const char *data, size_t length, int fd, bint wait)
    ssize_t packet_receive(int socket, char *data, size_t capacity, int *fd, bint peek)

cdef enum:
    PACKET_BYTES = 65536

PATIENCE = PROCTREE_PATIENCE_MS / 1000
MAX_PACKET = PACKET_BYTES
proctree_fallbacks = os.environ.get("SLABWATCH_FALLBACKS") == "1"

cdef tether *tethers = NULL  # every open one, changed under the GIL


cdef long check(long result) except -1:
    if result < 0:
        PyErr_SetFromErrno(OSError)
    return result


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


def facts(int pid):
    cdef proc_facts found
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
    return [signum for signum in range(1, NSIG) if sigguard_has_handler(signum)]


def carry_on_through(int signum):
    sigguard_carry_on(signum)


def die_with(int parent, uint64_t tag=0):
    sigguard_die_with(parent, tag)


def stop_on(int signum):
    sigguard_stop_on(signum)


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
        mmap(self.start, self.size, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)

    def __dealloc__(self):
        if self.start:
            munmap(self.start, self.size)


@cython.no_gc
cdef class Tether:
    """Owns a crew's supervisor and descriptors from the instant they exist, so Ctrl-C can leak none."""

    cdef tether t
    cdef readonly Mapping board
    cdef readonly int board_fd
    cdef bint listed

    def __cinit__(self, int seats, bytes board_name, size_t board_bytes, double grace, uint64_t first_tag):
        global tethers
        self.t.first_tag = first_tag
        self.t.owner, self.t.grace_ms = getpid(), <int64_t>(min(grace, 1e9) * 1000)
        self.t.control = self.t.far_control = self.t.pidfd = self.t.events = -1
        self.t.next, tethers, self.listed = tethers, &self.t, True
        self.t.fds = <int *>malloc(seats * sizeof(int))
        if not self.t.fds:
            raise MemoryError
        for seat in range(seats):
            self.t.fds[seat] = -1
        self.t.seats = self.t.fd_count = seats
        self.board_fd = self.new_memfd(board_name)
        check(ftruncate(self.board_fd, board_bytes))
        self.board = Mapping(self.board_fd, board_bytes)
        self.t.board = <int64_t *>self.board.start

    @property
    def usable(self):
        return self.listed and self.t.owner == getpid()

    @property
    def fds(self):
        return self.t.events, self.t.control, self.t.far_control

    @property
    def supervisor(self):
        return self.t.supervisor

    def channel(self, int seat):
        if not 0 <= seat < self.t.seats:
            raise IndexError(f"this crew has no worker {seat}")
        return self.t.fds[seat]

    def new_memfd(self, bytes name):
        return check(tether_keep(&self.t, syscall(SYS_memfd_create, <char *>name, 1)))  # MFD_CLOEXEC

    def keep_copy(self, int fd):
        return check(tether_keep(&self.t, fcntl(fd, F_DUPFD_CLOEXEC, 3)))

    def open_control(self):
        check(tether_open_control(&self.t))

    def open_channel(self, int seat, bytes order):
        self.channel(seat)
        check(tether_open_channel(&self.t, seat, order, len(order)))

    def launch(self, function, bint in_fork):
        cdef sigset_t everything, mask
        sigfillset(&everything)
        pthread_sigmask(SIG_SETMASK, &everything, &mask)  # the child starts with all signals blocked
        try:
            check(tether_attach(&self.t, self.fork_into(function) if in_fork else function()))
        finally:
            pthread_sigmask(SIG_SETMASK, &mask, NULL)

    cdef int fork_into(self, function) except -1:
        cdef int collecting = PyGC_Disable()  # a collection in the child would copy the whole heap
        PyOS_BeforeFork()
        cdef int pid = fork(), failure = errno
        if pid == 0:
            try:
                PyOS_AfterFork_Child()
                self.let_go_of_trainers_ends()
                function(collecting)
            finally:
                _exit(1)
        PyOS_AfterFork_Parent()
        if collecting:
            PyGC_Enable()
        if pid < 0:
            raise OSError(failure, f"cannot fork the supervisor: {os.strerror(failure)}")
        return pid

    cdef void let_go_of_trainers_ends(self) noexcept:
        self.t.far_control = self.t.fds[self.t.seats] = -1  # these two are now the supervisor's
        cdef tether *each = tethers
        while each:
            tether_close_fds(each)
            each = each.next

    def supervisor_ended(self):
        return tether_supervisor_ended(&self.t)

    def bury_supervisor(self):
        with nogil:
            tether_finish_end(&self.t, proc_now_ms())

    cdef void end(self) noexcept:
        global tethers
        if not self.listed:
            return
        self.listed = False
        cdef tether **link = &tethers
        while link[0] != &self.t:
            link = &link[0].next
        link[0] = self.t.next
        if self.t.owner != getpid():
            return
        with nogil:
            tether_begin_end(&self.t)
            tether_finish_end(&self.t, proc_now_ms())
        tether_close_fds(&self.t)
        if self.board is not None:
            self.board.retire()

    def close(self):
        self.end()

    def __dealloc__(self):
        self.end()
        free(self.t.fds)


def end_all_crews():
    # Keeps the GIL, so that the list holds still, and the descriptors, which a daemon thread may use.
    cdef int64_t began = proc_now_ms()
    cdef tether *each
    for finishing in (False, True):
        each = tethers
        while each:
            if each.owner == getpid() and finishing:
                tether_finish_end(each, began)
                each.owner = 0
            elif each.owner == getpid():
                tether_begin_end(each)
            each = each.next
