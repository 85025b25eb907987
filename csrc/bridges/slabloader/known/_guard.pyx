"""Checks a Guard's facts in a few microseconds, since that is done for every batch. See guard.py."""

from cpython.dict cimport PyDict_GetItem, PyDict_Next, PyDict_Size
from cpython.object cimport PyObject, PyTypeObject

cdef extern from "Python.h":
    PyObject *_PyType_Lookup(PyTypeObject *, object)
    object PyObject_GenericGetDict(object, void *)

ABSENT = object()
cdef object absent = ABSENT


cdef inline bint is_same(PyObject *found, object expected) noexcept:
    return (<PyObject *>absent if found == NULL else found) == <PyObject *>expected


def member(kind, str name):
    if not isinstance(kind, type):
        raise TypeError(f"{kind!r} is not a class")
    cdef PyObject *found = _PyType_Lookup(<PyTypeObject *>kind, name)
    return absent if found == NULL else <object>found


cdef bint has_contents(object container, tuple contents) except -1:
    cdef Py_ssize_t position = 0, at = 0
    cdef PyObject *key
    cdef PyObject *value
    if not isinstance(container, dict):
        if len(container) != len(contents):
            return False
        for at in range(len(contents)):
            if container[at] is not contents[at]:
                return False
        return True
    if 2 * PyDict_Size(container) != len(contents):
        return False
    while PyDict_Next(container, &position, &key, &value):
        if not (is_same(key, contents[at]) and is_same(value, contents[at + 1])):
            return False
        at += 2
    return True


def all_hold(dict items, dict members, dict containers, dict objects, list results):
    cdef tuple fact
    for fact in items.values():
        if not is_same(PyDict_GetItem(fact[0], fact[1]), fact[2]):
            return False
    for fact in members.values():
        if not is_same(_PyType_Lookup(<PyTypeObject *>fact[0], fact[1]), fact[2]):
            return False
    for fact in containers.values():
        if not has_contents(fact[0], fact[1]):
            return False
    for fact in objects.values():
        if type(fact[0]) is not fact[1] or PyObject_GenericGetDict(fact[0], NULL) is not fact[2]:
            return False
    for fact in results:
        if fact[0]() != fact[1]:
            return False
    return True
