# distutils: sources = csrc/signal_gate.c
"""`with gate:` keeps signal handlers from running, or raising, in the middle of the trainer's bookkeeping.

Python runs a handler between any two bytecodes of the main thread. Inside the gate, signals are only
noted, and their handlers run as it is left. So nothing inside may wait.
"""

import _signal
import signal
import threading

from cpython.exc cimport PyErr_CheckSignals


cdef extern from "signal_gate.h":
    void gate_set_main_thread(unsigned long thread)
    bint gate_enter()
    void gate_defer(int signum)
    void gate_leave()

cdef object getsignal = _signal.getsignal  # signal.getsignal wraps it in a slow enum lookup
cdef tuple watched = tuple([
    int(getattr(signal, name)) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGALRM")
])

gate_set_main_thread(threading.main_thread().ident)


cdef class Gate:
    def __enter__(self):
        if gate_enter():
            try:
                for signum in watched:
                    if callable(getsignal(signum)):
                        gate_defer(signum)
                PyErr_CheckSignals()  # for those that came just before
            except BaseException:
                gate_leave()
                raise

    def __exit__(self, kind, error, traceback):
        gate_leave()
        PyErr_CheckSignals()


gate = Gate()
