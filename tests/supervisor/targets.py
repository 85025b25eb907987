"""What the tests' workers run. It is a module of its own, so that spawned workers import little."""

import contextlib
import ctypes
import functools
import mmap
import multiprocessing.util
import os
import signal
import subprocess
import threading
import time
import weakref


def serve(context):
    """Answers each line with the repr of its value, as one unit of work."""
    context.heartbeat[0] += 1
    with open(context.fd, closefd=False) as requests, contextlib.suppress(ConnectionError):
        for request in requests:
            context.heartbeat[1] = 1
            answer = eval(request, globals(), {"context": context})
            context.heartbeat[0] += 1
            context.heartbeat[1] = 0
            os.write(context.fd, f"{answer!r}\n".encode())


def serve_and_tidy(path, context):
    left_open = open(f"{path}.open", "w")  # noqa: SIM115
    globals()["kept"] = left_open
    left_open.write("flushed")
    try:
        serve(context)
    finally:
        with open(path, "w") as file:
            file.write("finally")


def serve_with(shared, context):
    globals()["shared"] = shared
    serve(context)


def start_daemons():
    """A child in a session of its own, and one that has lost its parent too."""
    child = subprocess.Popen(["sleep", "60"], start_new_session=True)
    globals().setdefault("children", []).append(child)
    script = "sleep 60 >&2 & echo $!"
    return [child.pid, int(subprocess.check_output(["sh", "-c", script], start_new_session=True))]


def leave_orphans(count):
    """Returns their pids once they have exited."""
    script = f"for _ in $(seq {count}); do cat <&3 & echo $!; done 3<&0"
    with subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        shell.wait()
        shell.stdin.close()
        return list(map(int, shell.stdout.read().split()))


def start_child(code):
    """One that has ended by the time that this returns, but is not yet waited for."""
    child = subprocess.Popen(["sh", "-c", f"exit {code}"])
    globals().setdefault("children", []).append(child)
    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)


def exit_code_of_fork(function):
    if (pid := os.fork()) == 0:
        try:
            function()
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def fill_shared_memory(size):
    globals()["memory"] = memory = mmap.mmap(-1, size)
    memory[:: mmap.PAGESIZE] = b"x" * (size // mmap.PAGESIZE)


def cycles_are_collected():
    class Cycle:
        def __init__(self):
            self.me = self

    first = weakref.ref(Cycle())
    for _ in range(20_000):
        Cycle()
    return first() is None


def stuck_in_sleep():
    time.sleep(60)


def stuck_in_c():
    while True:
        ctypes.PyDLL(None).sleep(60)  # which keeps the GIL


def stuck_under_sigstop():
    os.kill(os.getpid(), signal.SIGSTOP)


def crash():
    ctypes.string_at(0)


def make_progress(context, seconds):
    for _ in range(int(seconds * 100)):
        time.sleep(0.01)
        context.heartbeat[0] += 1


def start_daemons_and_stick(context):
    start_daemons()
    os.write(context.fd, b"1")
    [stuck_in_sleep, stuck_in_c, stuck_under_sigstop][context.index % 3]()


class FailsToLoad:
    def __reduce__(self):
        return functools.partial(int, "cannot be loaded"), ()


def serve_once(context):
    os.write(context.fd, repr(eval(os.read(context.fd, 999))).encode())


def finish_late(folder):
    def touch(name):
        time.sleep(0.1)
        open(f"{folder}/{name}", "w").close()

    def after_the_main_thread():
        threading.main_thread().join()
        touch("thread")

    multiprocessing.util.Finalize(None, touch, ["finalizer"], exitpriority=1)
    threading.Thread(target=after_the_main_thread).start()


def sleep_and_tidy():
    try:
        os.write(1, b"sleeping\n")
        time.sleep(60)
    finally:
        os.write(1, b"tidied\n")


def wait_for_ever():
    threading.Event().wait()


def wait_for_ever_in_c():
    mutex, libc = ctypes.create_string_buffer(64), ctypes.CDLL(None)
    for _ in range(2):
        libc.pthread_mutex_lock(mutex)


def wait_for_signal(signum):
    (lock := threading.Lock()).acquire()
    signal.signal(signum, lambda *_: lock.release())
    return lock.acquire()
