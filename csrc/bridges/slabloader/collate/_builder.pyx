# cython: wraparound=False
"""Walks samples into a tree of columns, with the structure that default_collate would give them."""

from collections import OrderedDict

import numpy
import torch

from slabloader.collate import fallback, padding
from slabloader.errors import NestingError
from slabloader.torch_internals import active_mode, handlers_are_stock

cimport cython
from cpython.dict cimport PyDict_GetItemWithError, PyDict_Next
from cpython.object cimport PyObject
from cpython.sequence cimport PySequence_Fast_GET_SIZE, PySequence_Fast_ITEMS

from slabloader.collate._columns cimport Objects, Text, new_column, new_objects
from slabloader.collate._pad cimport pad_rows
from slabloader.collate._views cimport View, copy_view, dtype_of, prefetch_tensor, read_view
from slabloader.slabs._field cimport Dtype, Field, dtype_of_torch, new_field
from slabloader.slabs._pool cimport Pool

cdef extern from *:
    void __builtin_prefetch(const void *address)

cdef enum:
    PREFETCHED_SAMPLES = 1000

cdef object Kind = fallback.Kind
cdef object COLUMN = Kind.COLUMN, TEXT = Kind.TEXT, MAPPING = Kind.MAPPING
cdef object NAMEDTUPLE = Kind.NAMEDTUPLE, SEQUENCE = Kind.SEQUENCE
cdef int max_depth = fallback.MAX_DEPTH
cdef dict stock_kinds = {
    torch.Tensor: COLUMN, numpy.ndarray: COLUMN, int: COLUMN, float: COLUMN, bool: COLUMN,
    str: TEXT, bytes: TEXT, dict: MAPPING, tuple: SEQUENCE, list: SEQUENCE,
    **{numpy.dtype(code).type: COLUMN for code in "?bBhHiIlLqQefdFD"},
}


cdef inline int note_error(Node node, object error) except -1:
    if node.error is None:
        node.error, node.error_row = error.with_traceback(None), node.plan.row
    return 0


cdef inline int raise_noted_error(Node node) except -1:
    if node.error is not None:
        error, node.error = node.error, None
        raise fallback.located(error, node.path, node.plan.labels, node.error_row)
    return 0


cdef list outlines_of(list nodes, list columns, list texts):
    cdef Node node
    cdef list outlines = [node.outline(columns, texts) if node.error is None else None for node in nodes]
    return None if None in outlines else outlines


@cython.final
cdef class Padded(Objects):
    cdef object pad
    cdef dict beside

    cdef object snapshot(self, object item):
        """An array stands in for a tensor, since it is made several times faster."""
        cdef View view
        cdef Dtype dtype
        cdef Field field
        if type(item) is list and (not item or type((<list>item)[0]) is int):
            return (<list>item)[:]
        if self.plan.has_mode or not read_view(item, &view) or (dtype := dtype_of(item)) is None or dtype.torch_only:
            return Objects.snapshot(self, item)
        field = new_field(None, tuple([view.shape[axis] for axis in range(view.ndim)]), dtype)
        copy_view(field.start, &view, field.nbytes, False, NULL)
        return field.array()

    cdef int add(self, object item) except -1:
        self.items.append(self.snapshot(item) if self.plan.streaming else item)
        return 0

    def empty(self, shape, torch_dtype):
        if (dtype := dtype_of_torch(torch_dtype)) is None:
            return torch.empty(shape, dtype=torch_dtype)
        return self.plan.result(new_field(self.plan.pool, tuple(shape), dtype), False)

    cdef object finish(self, bint bare):
        self.restore()
        padded = None
        is_plain = self.pad.axes == (0,)
        if is_plain and (not self.plan.has_mode or all([type(item) is list and not item for item in self.items])):
            padded = pad_rows(self.plan.pool, self.items, self.pad, self.path)
        if padded is None:
            items = padding.as_uniform_tensors(self.items, self.pad, self.path, self.plan.labels)
            is_watched = self.plan.has_mode or any([item.requires_grad for item in items])
            if is_watched or not is_plain:
                values, self.beside = padding.pad_in_torch(items, self.pad, self.path, None if is_watched else self.empty)
                self.plan.holds_tensors = True
                return values
            padded = pad_rows(self.plan.pool, items, self.pad, self.path)
            if padded is None:
                raise padding.cannot_pad(items[0], self.path)
        values, beside = padded
        self.beside = {key: self.plan.result(field, bare) for key, field in beside.items()}
        return self.plan.result(values, bare)


@cython.final
cdef class Keyed(Node):
    """Any mapping: as in torch, the first sample's keys are looked up in every other."""

    cdef object first
    cdef tuple keys
    cdef list children

    cdef int add(self, object item) except -1:
        cdef Py_ssize_t at, position = 0
        cdef PyObject *key
        cdef PyObject *found = NULL
        cdef Node child
        for at in range(len(self.keys)):
            child = <Node>self.children[at]
            if child.error is not None:
                continue
            # Samples mostly have the very same keys in the same order, and then need no lookup.
            if type(item) is dict and not (
                PyDict_Next(item, &position, &key, &found) and <object>key is self.keys[at]
            ):
                found = PyDict_GetItemWithError(item, self.keys[at])
            if found:
                value = <object>found
            else:
                try:
                    value = item[self.keys[at]]
                except Exception as error:
                    note_error(child, error)
                    continue
            child.add(value)
        return 0

    cdef object finish(self, bint bare):
        cdef bint is_dict = type(self.first) is dict
        cdef dict values = {}
        cdef Node child
        for key, child in zip(self.keys, self.children):
            raise_noted_error(child)
            values[key] = child.finish(bare and is_dict)
            if type(child) is Padded:
                values.update((<Padded>child).beside)
        return values if is_dict else fallback.rebuild_mapping(self.first, values)

    cdef object outline(self, list columns, list texts):
        children = outlines_of(self.children, columns, texts)
        if children is not None and type(self.first) in (dict, OrderedDict):
            return "mapping", type(self.first), self.keys, children


@cython.final
cdef class Positional(Node):
    """Any sequence. A namedtuple is `named`: torch cuts it to its shortest sample, with no check."""

    cdef object first
    cdef list children
    cdef bint named

    cdef int add(self, object item) except -1:
        cdef Py_ssize_t at, size, expected = len(self.children)
        if self.error is not None:
            return 0
        if type(item) is not tuple and type(item) is not list:
            try:
                if not self.named:
                    len(item)
                item = tuple(item)
            except Exception as error:
                return note_error(self, error)
        size = PySequence_Fast_GET_SIZE(item)
        if size != expected and not self.named:
            return note_error(self, fallback.LengthMismatch(size, expected))
        if size < expected:
            del self.children[size:]
        for at in range(min(size, expected)):
            if at >= PySequence_Fast_GET_SIZE(item):  # a child ran Python code that changed the list
                return note_error(self, fallback.LengthMismatch(at, expected))
            value = <object>PySequence_Fast_ITEMS(item)[at]
            (<Node>self.children[at]).add(value)
        return 0

    cdef object finish(self, bint bare):
        cdef bint is_list = not self.named and (type(self.first) is list or isinstance(self.first, tuple))
        cdef Node child
        cdef list values = []
        raise_noted_error(self)
        for child in self.children:
            raise_noted_error(child)
            values.append(child.finish(bare and is_list))
        if self.named:
            return type(self.first)(*values)
        return values if is_list else fallback.rebuild_sequence(self.first, values)

    cdef object outline(self, list columns, list texts):
        children = outlines_of(self.children, columns, texts)
        if children is not None and (type(self.first) is list or isinstance(self.first, tuple)):
            return "sequence", type(self.first) if self.named else list, children


cdef Node new_node(Plan plan, tuple path, object first, object pad, bint in_tuple):
    cdef Padded padded
    cdef Keyed keyed
    cdef Positional positional
    cdef Text text
    if len(path) > max_depth:
        raise fallback.nested_too_deeply(path)
    if pad is not None and type(pad) is not dict:
        padded = Padded.__new__(Padded)
        padded.plan, padded.path, padded.items, padded.pad = plan, path, [], pad
        return padded
    kind = stock_kinds.get(type(first)) if plan.stock_handlers else None
    if kind is None:
        kind = fallback.classify(first)
    if pad is not None:
        pad = padding.resolve(pad, first, path)
    if kind is COLUMN:
        return new_column(plan, path, first)
    if kind is MAPPING:
        keyed = Keyed.__new__(Keyed)
        keyed.plan, keyed.path, keyed.first, keyed.keys = plan, path, first, tuple(first)
        keyed.children = [
            new_node(plan, path + (key,), first[key], pad.get(key) if pad else None, False) for key in keyed.keys
        ]
        return keyed
    if kind is SEQUENCE or kind is NAMEDTUPLE:
        positional = Positional.__new__(Positional)
        positional.plan, positional.path, positional.first = plan, path, first
        positional.named = kind is NAMEDTUPLE
        positional.children = [
            new_node(plan, path + (at,), item, pad.get(at) if pad else None, True)
            for at, item in enumerate(first)
        ]
        return positional
    if kind is TEXT:
        text = Text.__new__(Text)
        text.plan, text.path, text.items, text.as_tuple = plan, path, [], in_tuple
        return text
    return new_objects(plan, path, in_tuple)


cdef inline void prefetch_field(PyObject *value, bint behind) noexcept:
    if behind:
        prefetch_tensor(<object>value)
    else:
        __builtin_prefetch(value)


cdef inline void prefetch_fields(PyObject *sample, bint behind) noexcept:
    """The objects in a sample, or what lies `behind` those that are tensors."""
    cdef PyObject *value
    cdef Py_ssize_t position = 0
    if type(<object>sample) is tuple:
        for position in range(PySequence_Fast_GET_SIZE(<object>sample)):
            value = PySequence_Fast_ITEMS(<object>sample)[position]
            prefetch_field(value, behind)
    elif type(<object>sample) is dict:
        while PyDict_Next(<object>sample, &position, NULL, &value):
            prefetch_field(value, behind)


cdef inline void prefetch_samples(list samples, Py_ssize_t at, bint with_tensors) noexcept:
    """A long list has left the cache. Each step asks for what the pointers of the last one lead to."""
    cdef PyObject **items = PySequence_Fast_ITEMS(samples)
    if at + 12 < len(samples) and len(samples) >= PREFETCHED_SAMPLES:
        __builtin_prefetch(items[at + 12])
        prefetch_fields(items[at + 6], False)
        if with_tensors:
            prefetch_fields(items[at + 3], True)


@cython.final
cdef class Builder:
    """One batch of at most `capacity` samples. With `streaming`, a sample may change once it is added."""

    def __cinit__(self, Pool pool, Py_ssize_t capacity, pad, bint streaming):
        cdef Plan plan = Plan.__new__(Plan)
        plan.pool, plan.capacity, plan.streaming, plan.fallbacks = pool, capacity, streaming, []
        plan.index = plan.coming_index = -1
        plan.stock_handlers, plan.has_mode = handlers_are_stock(), active_mode() is not None
        self.plan, self.pad = plan, pad

    def __len__(self):
        return self.plan.row

    @property
    def nbytes(self):
        return self.plan.nbytes

    @property
    def fallbacks(self):
        return self.plan.fallbacks

    @property
    def holds_tensors(self):
        return self.plan.holds_tensors

    def write_into(self, list windows):
        """Makes this a part of a batch. Each column goes into its window, if there is one and it fits.

        finish() then gives an outline of the batch, with its columns and its lists of text in that order.
        Parts with equal outlines can be joined. The outline is None if the batch must be collated whole.
        """
        self.plan.windows, self.plan.columns = windows, []

    cpdef int append(self, object sample) except -1:
        if self.plan.row >= self.plan.capacity:
            raise IndexError(f"This batch is full at {self.plan.capacity} samples.")
        if self.root is None:
            try:
                self.root = new_node(self.plan, (), sample, self.pad, self.as_tuple)
            except NestingError:
                if self.pad is not None:
                    raise
                self.root = new_objects(self.plan, (), self.as_tuple)
        self.root.add(sample)
        self.plan.row += 1
        return 0

    def extend(self, samples):
        cdef Py_ssize_t at = 0
        self.as_tuple = type(samples) is tuple
        if type(samples) is not list:
            samples = list(samples)
        while at < len(<list>samples):
            prefetch_samples(samples, at, self.plan.reads_tensors)
            self.append((<list>samples)[at])
            at += 1

    def finish(self, labels=None, bint bare=False):
        """The batch. `labels` names its rows in errors. With `bare`, Fields stand in for tensors."""
        cdef Node root = self.root
        if root is None:
            raise IndexError("list index out of range: a batch needs at least one sample")
        self.root, self.plan.labels, self.plan.capacity = None, labels, 0
        if self.plan.windows is not None:
            columns, texts = [], []
            outlines = outlines_of([root], columns, texts)
            return outlines[0] if outlines and columns == self.plan.columns else None, columns, texts
        batch = root.finish(bare)
        if self.plan.pool is not None:
            self.plan.pool.note_batch(self.plan.nbytes)
        return batch
