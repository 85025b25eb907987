# distutils: sources = csrc/copy.c
# cython: cdivision=True
"""The leaves of a batch: each takes one field of every sample, and writes it into its row.

A column is planned from the first sample. When a later one does not fit, the column turns its rows
back into objects and torch finishes that field. So adding never fails on a sample's account, and
errors come at the end, in the order in which torch would raise them.
"""

import numpy
import torch

from slabloader.collate import fallback, placement
from slabloader.slabs.subclasses import as_subclass, is_ordinary_subclass

cimport cython
cimport numpy as cnp
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport PyObject
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from kernels cimport copy_fence, copy_rows, copy_should_stream
from slabloader.collate._views cimport View, copy_view, dtype_of, move_channels_last, read_view
from slabloader.slabs._field cimport dtype_of_numpy, dtype_of_torch, new_field

cnp.import_array()

cdef enum:
    DEFERRED_ROW_BYTES = 256  # shorter rows are copied at once, while their sample is in the cache
    DEFERRED_BYTES = 1 << 20
    ROWS_TO_LEARN_FROM = 4
    UNWRAPPED_ROW_BYTES = 32 << 10  # below this, taking a subclass apart costs more than a late copy

cdef dict number_dtypes = {
    int: dtype_of_torch(torch.int64), float: dtype_of_torch(torch.float64), bool: dtype_of_torch(torch.bool)
}
for code in "?bBhHiIlqefdFD":  # not uint64, whose scalars torch refuses
    number_dtypes[numpy.dtype(code).type] = dtype_of_numpy(numpy.dtype(code).num)


@cython.final
cdef class Plan:
    """What the nodes of one batch share. It does not refer to them, so a batch dies without the GC."""

    cdef Field new_field(self, tuple shape, Dtype dtype):
        if self.windows is None:
            return new_field(self.pool, shape, dtype)
        cdef Field field = self.windows[len(self.columns)] if len(self.columns) < len(self.windows) else None
        if field is None or field.dtype is not dtype or field.shape != shape:
            field = new_field(self.pool, shape, dtype)
        self.columns.append(field)
        return field

    cdef object result(self, Field field, bint bare):
        self.nbytes += field.nbytes
        if bare:
            return field
        self.holds_tensors = True
        return field.tensor()


@cython.no_gc
cdef class Node:
    """One place in the structure of a sample. With `bare`, finish() may give a Field for a tensor."""

    cdef int add(self, object item) except -1:
        raise NotImplementedError

    cdef object finish(self, bint bare):
        raise NotImplementedError

    cdef object outline(self, list columns, list texts):
        """In the place of finish(): see Builder.write_into."""
        return None


cdef class Text(Node):
    """Passes its items through: as in torch, in a tuple under a sequence and in a list elsewhere."""

    cdef int add(self, object item) except -1:
        self.items.append(item)
        return 0

    cdef object finish(self, bint bare):
        return tuple(self.items) if self.as_tuple else self.items

    cdef object outline(self, list columns, list texts):
        texts.append(self.items)
        return ("text", tuple if self.as_tuple else list) if type(self) is Text else None


cdef class Objects(Text):
    """Keeps the items themselves, and copies them only if the dataset turns out to reuse a buffer."""

    cdef int add(self, object item) except -1:
        if type(item) is int or type(item) is float or type(item) is str:  # it cannot change
            self.items.append(item)
            return 0
        # The first two items that hold any bytes decide. `first` is None, then (row, copy), then False.
        if self.first is not False and self.plan.streaming and self.plan.capacity > 1 and not self.snapshots:
            if fallback.is_empty_array(item):
                pass
            elif self.first is None:
                self.first = len(self.items), fallback.snapshot(item)
            else:
                (row, copy), self.first = self.first, False
                if fallback.same_memory(item, self.items[row]):
                    self.items[row], self.snapshots = copy, True
        self.items.append(fallback.snapshot(item) if self.snapshots else item)
        return 0

    cdef object finish(self, bint bare):
        self.plan.holds_tensors = True
        result, note = fallback.collate_field(Text.finish(self, bare), self.path, self.plan.labels)
        self.plan.fallbacks.append(note)
        if isinstance(result, torch.Tensor) and result.layout is torch.strided:
            self.plan.nbytes += result.numel() * result.element_size()
        return result


cdef bint looks_channels_last(View *view) noexcept:
    """Torch's test, by which stack keeps that layout. False too where the layout is C order anyway."""
    cdef int64_t least, pixels = 1
    cdef int axis
    if not 4 <= view.ndim <= 5 or view.shape[1] < 2 or not view.strides[1]:
        return False
    least = view.strides[1] * view.shape[1]
    for axis in range(view.ndim - 1, 1, -1):
        if view.strides[axis] < least:
            return False
        least = view.strides[axis] * view.shape[axis]
        pixels *= view.shape[axis]
    return pixels > 1 and view.shape[0] > 0 and view.strides[0] >= least


cdef Objects new_objects(Plan plan, tuple path, bint as_tuple):
    cdef Objects node = Objects.__new__(Objects)
    node.plan, node.path, node.items, node.as_tuple = plan, path, [], as_tuple
    return node


cdef class Column(Node):
    cdef Field field
    cdef Py_ssize_t row_bytes
    cdef Objects objects  # set once a sample did not fit

    cdef list rows_as_objects(self):
        raise NotImplementedError

    cdef int give_up(self, object item) except -1:
        if self.objects is None:
            self.objects = new_objects(self.plan, self.path, False)
            self.field.keep_rows(self.plan.row)
            self.objects.items = self.rows_as_objects()
            self.objects.snapshots = self.plan.streaming
        return self.objects.add(item)

    cdef object finish(self, bint bare):
        if self.objects is not None:
            return self.objects.finish(bare)
        self.field.keep_rows(self.plan.row)
        return self.plan.result(self.field, bare)

    cdef object outline(self, list columns, list texts):
        if self.objects is not None:
            return None
        columns.append(Column.finish(self, True))
        return self.field.dtype.code, self.field.shape[1:]


@cython.final
cdef class Numbers(Column):
    """Python's ints, floats and bools, and NumPy's scalars, all of exactly one type."""

    cdef object kind

    cdef int add(self, object item) except -1:
        cdef int overflow = 0
        cdef char *target = self.field.start + self.plan.row * self.row_bytes
        cdef char *value
        if type(item) is not self.kind or self.objects is not None:
            return self.give_up(item)
        if type(item) is int:
            (<int64_t *>target)[0] = PyLong_AsLongLongAndOverflow(item, &overflow)
            if overflow:
                return self.give_up(item)
        elif type(item) is float:
            (<double *>target)[0] = PyFloat_AS_DOUBLE(item)
        elif type(item) is bool:
            target[0] = item is True
        else:
            value = <char *><PyObject *>item + sizeof(PyObject)  # where PyArrayScalar_VAL reads
            if self.row_bytes == 8:
                memcpy(target, value, 8)
            elif self.row_bytes == 4:
                memcpy(target, value, 4)
            else:
                memcpy(target, value, self.row_bytes)
        return 0

    cdef list rows_as_objects(self):
        values = self.field.array()
        return values.tolist() if self.kind in (int, float, bool) else list(map(self.kind, values))

    cdef object outline(self, list columns, list texts):
        return Column.outline(self, columns, texts) and ("column", False, self.kind)


@cython.final
cdef class Arrays(Column):
    """Arrays or tensors of one dtype and shape.

    Rows of a finished list are only noted, and copied together at the end: without the GIL, with
    prefetching, and on several threads. Rows of a stream are copied at once, and the sample dropped.
    """

    cdef View first
    cdef bint are_tensors, channels_last, stream
    cdef const char **sources
    cdef list held
    cdef size_t origin, step, last_address
    cdef Py_ssize_t last_index

    def __dealloc__(self):
        free(self.sources)

    cdef int add(self, object item) except -1:
        cdef View view
        cdef int axis
        if self.objects is not None or not read_view(item, &view):
            return self.give_up(item)
        if view.kind != self.first.kind or view.ndim != self.first.ndim:
            return self.give_up(item)
        if self.channels_last:
            if not looks_channels_last(&view):
                return self.give_up(item)
            move_channels_last(&view)
        for axis in range(view.ndim):
            if view.shape[axis] != self.first.shape[axis]:
                return self.give_up(item)
        if self.sources and view.contiguous:
            self.sources[self.plan.row] = view.data
            self.held.append(item)
        else:
            coming = self.guess_coming(<size_t>view.data)
            copy_view(self.field.start + self.plan.row * self.row_bytes, &view, self.row_bytes, self.stream, coming)
        return 0

    cdef inline void *guess_coming(self, size_t address) noexcept:
        """Where a later sample will lie, if these are rows of one array. A wrong guess costs nothing."""
        cdef Py_ssize_t index = self.plan.index
        if index < 0 or self.plan.coming_index < 0:
            return NULL
        if self.step and address == self.origin + index * self.step:
            return <void *>(self.origin + self.plan.coming_index * self.step)
        if 0 < self.plan.row <= ROWS_TO_LEARN_FROM and index != self.last_index:
            self.step = <Py_ssize_t>(address - self.last_address) // (index - self.last_index)
            self.origin = address - index * self.step
        self.last_address, self.last_index = address, index
        return NULL

    cdef int flush(self) except -1:
        cdef int threads
        if self.sources:
            threads = torch.get_num_threads()
            with nogil:
                copy_rows(self.field.start, self.sources, self.plan.row, self.row_bytes, threads)
        if self.stream:
            copy_fence()
        return 0

    cdef list rows_as_objects(self):
        self.flush()
        rows = self.field.tensor()
        if self.channels_last:
            rows = rows.movedim(-1, 2)
        return [row if self.are_tensors else row.numpy() for row in rows.unbind()]

    cdef object finish(self, bint bare):
        if self.objects is not None:
            return self.objects.finish(bare)
        self.flush()
        if self.channels_last:  # torch keeps this layout
            return Column.finish(self, False).movedim(-1, 2)
        return Column.finish(self, bare)

    cdef object outline(self, list columns, list texts):
        self.flush()
        row = Column.outline(self, columns, texts)
        return row and ("column", self.channels_last, self.are_tensors, row)


@cython.final
cdef class Subclassed(Objects):
    """Tensors of a subclass, whose own `__torch_function__` must decide the batch's type and metadata.

    Large rows of a stream are written at once. Torch then stacks stand-ins that view those rows, with their
    samples' types and attributes, and finds the stacking done.
    """

    cdef Arrays column
    cdef list wrappers

    cdef int add(self, object item) except -1:
        if self.column is None:
            return Objects.add(self, item)
        if is_unwrappable(item):
            self.wrappers.append((type(item), dict(vars(item))))
            return self.column.add(torch.Tensor.as_subclass(item, torch.Tensor))
        self.wrappers.append(None)
        return self.column.give_up(item)

    cdef object finish(self, bint bare):
        whole = None
        if self.column is not None:
            if self.column.objects is None:
                whole = self.column.finish(False)
            rows = self.column.objects.items if whole is None else whole.unbind()
            self.items = [as_subclass(row, *it) if it else row for row, it in zip(rows, self.wrappers)]
        self.plan.holds_tensors = True
        with placement.stacking(self.plan.pool, self.items, whole):
            result = fallback.collate_in_torch(self.items, self.path, self.plan.labels)
        if whole is None and isinstance(result, torch.Tensor):
            self.plan.nbytes += result.nbytes
        return result


cdef bint is_unwrappable(object item) except -1:
    return isinstance(item, torch.Tensor) and is_ordinary_subclass(type(item)) and not item.requires_grad


cdef Node new_subclassed(Plan plan, tuple path, object first):
    cdef View view
    cdef Subclassed node = Subclassed.__new__(Subclassed)
    plain = torch.Tensor.as_subclass(first, torch.Tensor)
    if not read_view(plain, &view) or dtype_of(plain) is None:
        return new_objects(plan, path, False)
    node.plan, node.path, node.items = plan, path, []
    if plan.streaming and plan.windows is None and plain.nbytes >= UNWRAPPED_ROW_BYTES:
        node.column, node.wrappers = new_column(plan, path, plain), []
    return node


cdef Node new_column(Plan plan, tuple path, object first):
    cdef Dtype dtype = number_dtypes.get(type(first))
    cdef Numbers numbers
    if dtype is not None:
        numbers = Numbers.__new__(Numbers)
        numbers.plan, numbers.path, numbers.kind, numbers.row_bytes = plan, path, type(first), dtype.size
        numbers.field = plan.new_field((plan.capacity,), dtype)
        return numbers

    if type(first) is not torch.Tensor and is_unwrappable(first):
        return new_subclassed(plan, path, first)

    cdef Arrays arrays = Arrays.__new__(Arrays)
    cdef View *view = &arrays.first
    if not read_view(first, view) or (dtype := dtype_of(first)) is None:
        return new_objects(plan, path, False)
    if looks_channels_last(view):
        move_channels_last(view)
        arrays.channels_last = True
    arrays.plan, arrays.path, arrays.are_tensors = plan, path, not cnp.PyArray_Check(first)
    plan.reads_tensors |= arrays.are_tensors
    shape = [plan.capacity] + [view.shape[axis] for axis in range(view.ndim)]
    arrays.field = plan.new_field(tuple(shape), dtype)
    arrays.row_bytes = arrays.field.nbytes // plan.capacity
    arrays.stream = copy_should_stream(arrays.row_bytes, arrays.field.nbytes)
    if not plan.streaming and arrays.row_bytes >= DEFERRED_ROW_BYTES and arrays.field.nbytes >= DEFERRED_BYTES:
        arrays.sources, arrays.held = <const char **>calloc(plan.capacity, sizeof(char *)), []
    return arrays


def stack_natively(Pool pool, tensors):
    """torch.stack into a slab, or None unless the tensors are plain and alike."""
    cdef Plan plan = Plan.__new__(Plan)
    if not isinstance(tensors, (list, tuple)) or type(tensors[0]) is not torch.Tensor:
        return None
    plan.pool, plan.capacity = pool, len(tensors)
    cdef Node column = new_column(plan, (), tensors[0])
    if type(column) is not Arrays:
        return None
    for tensor in tuple(tensors):
        column.add(tensor)
        plan.row += 1
        if (<Arrays>column).objects is not None:
            return None
    return column.finish(False)
