# distutils: sources = csrc/signal_gate.c
"""`with gate:` keeps signal handlers from running, or raising, in the middle of a step that must be whole.

Python runs a handler between any two bytecodes of the main thread. Inside the gate, every signal that has
a Python handler is only noted, and its handler runs as the gate is left. So nothing inside may wait.
A handler that is set inside the gate is not held back, nor is `_thread.interrupt_main()`, which sends
no signal.
"""

import _signal
import threading

from cpython.exc cimport PyErr_CheckSignals
from cpython.object cimport Py_TYPE


cdef extern from "Python.h":
    enum: METH_O
    ctypedef object (*PyCFunction)(void *module, object argument)
    bint PyCFunction_Check(object function)
    int PyCFunction_GET_FLAGS(object function)
    PyCFunction PyCFunction_GET_FUNCTION(object function)
    void *PyCFunction_GET_SELF(object function)

cdef extern from "signal_gate.h":
    enum: GATE_LAST_SIGNAL
    void gate_set_main_thread(unsigned long thread)
    bint gate_enter()
    void gate_defer(int signum)
    void gate_leave()

# Nothing tells us when a handler is set, so every entry asks about every signal. To make that cheap it
# skips signal.getsignal's enum lookup and, where it can, Python's calling convention too.
cdef object getsignal = _signal.getsignal
cdef bint is_direct = PyCFunction_Check(getsignal) and PyCFunction_GET_FLAGS(getsignal) == METH_O
cdef tuple numbers = tuple(range(1, GATE_LAST_SIGNAL + 1))

gate_set_main_thread(threading.main_thread().ident)


cdef int defer_handled_signals() except -1:
    cdef PyCFunction direct = PyCFunction_GET_FUNCTION(getsignal) if is_direct else NULL
    cdef void *module = PyCFunction_GET_SELF(getsignal) if is_direct else NULL
    for signum in numbers:
        handler = direct(module, signum) if direct else getsignal(signum)
        if Py_TYPE(handler).tp_call:
            gate_defer(signum)
    return 0


cdef class Gate:
    def __enter__(self):
        if gate_enter():
            try:
                defer_handled_signals()
                PyErr_CheckSignals()  # for those that came just before
            except BaseException:
                gate_leave()
                raise

    def __exit__(self, kind, error, traceback):
        gate_leave()
        PyErr_CheckSignals()


gate = Gate()
