# distutils: sources = csrc/copy.c
# cython: cdivision=True
"""The leaves of a batch: each takes one field of every sample, and writes it into its row.

A column is planned from the first sample. When a later one does not fit, the column turns its rows
back into objects and torch finishes that field. So adding never fails on a sample's account, and
errors come at the end, in the order in which torch would raise them.
"""

import numpy
import torch
from torch.utils.data import get_worker_info

from slabloader.collate import fallback, placement, snapshots
from slabloader.slabs.subclasses import as_subclass, is_ordinary_subclass
from slabloader.torch_internals import without_subclasses

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport PyObject, PyObject_TypeCheck, PyTypeObject
from libc.float cimport FLT_MAX
from libc.math cimport fabs, isfinite
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcmp, memcpy

from kernels cimport copy_fence, copy_rows, copy_should_stream
from slabloader.collate._views cimport View, copy_view, dtype_of, move_channels_last, read_raw_view, read_view
from slabloader.slabs._field cimport dtype_of_numpy, dtype_of_torch, new_field

cnp.import_array()

cdef enum:
    DEFERRED_ROW_BYTES = 256  # shorter rows are copied at once, while their sample is in the cache
    DEFERRED_BYTES = 1 << 20
    ROWS_TO_LEARN_FROM = 4
    UNWRAPPED_ROW_BYTES = 32 << 10  # below this, taking a subclass apart costs more than a late copy

cdef object Tensor = torch.Tensor, strided = torch.strided
cdef Dtype FLOAT32 = dtype_of_torch(torch.float32), FLOAT64 = dtype_of_torch(torch.float64)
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


cdef Py_ssize_t bytes_in(View *view) noexcept:
    cdef Py_ssize_t axis, size = view.item_bytes
    for axis in range(view.ndim):
        size *= view.shape[axis]
    return size


cdef bytes bytes_of(View *view):
    cdef bytes copy = PyBytes_FromStringAndSize(NULL, bytes_in(view))
    copy_view(PyBytes_AS_STRING(copy), view, len(copy), False, NULL)
    return copy


cdef bint still_holds(object item, bytes noted) except -1:
    cdef View view
    if not read_raw_view(item, &view) or bytes_in(&view) != len(noted):
        return False
    if not view.contiguous or not noted:
        return bytes_of(&view) == noted
    return not memcmp(view.data, PyBytes_AS_STRING(noted), len(noted))


cdef class Objects(Text):
    """Keeps the items themselves. In a stream it notes their bytes, which costs far less than a clone.

    An item whose bytes have changed by the end is replaced by a copy that has the old ones. See snapshots.py.
    """

    cdef int add(self, object item) except -1:
        cdef View view
        if not self.plan.streaming:
            pass
        elif type(item) is list:
            item = self.snapshot(item)
        elif type(item) in number_dtypes or type(item) is str:
            pass
        elif not read_raw_view(item, &view):
            item = self.snapshot(item)
        else:
            if self.noted is None:
                self.noted, self.first_kind = [None] * self.plan.capacity, view.kind
            self.has_other_kinds |= view.kind != self.first_kind
            if self.plan.row + 1 < self.plan.capacity:
                self.noted[len(self.items)] = bytes_of(&view)
        self.items.append(item)
        return 0

    cdef object snapshot(self, object item):
        if not (type(item) is list or cnp.PyArray_Check(item) or PyObject_TypeCheck(item, <PyTypeObject *>Tensor)):
            return item
        if self.watched is None:
            self.watched = {}
        return snapshots.snapshot(item, self.plan.row, self.watched)

    cdef int restore(self) except -1:
        cdef Py_ssize_t row
        if self.watched:
            snapshots.refuse_overwritten(self.watched, self.path, self.plan.labels)
        for row in range(len(self.items) if self.noted else 0):
            if (noted := self.noted[row]) is not None and not still_holds(self.items[row], noted):
                self.items[row] = snapshots.restored(self.items[row], noted, self.path, self.plan.labels, row)
        self.noted = None
        return 0

    cdef str why(self):
        """It is asked for every batch, so the usual reasons are found without a call to Python."""
        if self.reason is None and self.plan.stock_handlers:
            for item in self.items:
                if type(item) is not type(self.items[0]):
                    return "mixed types"
            if self.has_other_kinds:
                return "mixed dtypes"
        return self.reason or fallback.reason(self.items)

    cdef object finish(self, bint bare):
        self.restore()
        self.plan.holds_tensors = True
        result = fallback.collate_in_torch(Text.finish(self, bare), self.path, self.plan.labels)
        self.plan.fallbacks.append((fallback.field_name(self.path), self.why()))
        if type(result) is Tensor and result.layout is strided:
            self.plan.nbytes += result.nbytes
        return result


cdef bint looks_channels_last(View *view) noexcept:
    """Torch's test, by which stack keeps that layout."""
    cdef int64_t least
    cdef int axis
    if not 4 <= view.ndim <= 5 or not view.shape[1] or not view.strides[1]:
        return False
    least = view.strides[1] * view.shape[1]
    for axis in range(view.ndim - 1, 1, -1):
        if view.strides[axis] < least or not view.shape[axis]:
            return False
        least = view.strides[axis] * view.shape[axis]
    return least != view.strides[1] and view.shape[0] > 0 and view.strides[0] >= least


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
            if self.objects.items and type(item) is not type(self.objects.items[0]):
                self.objects.reason = "mixed types"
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

    cdef Field as_floats(self):
        """Torch's result for a mix of Python's ints and floats, or None. Labels read from JSON often are."""
        cdef Py_ssize_t row, rows = self.plan.row
        cdef bint doubles = self.kind is float
        cdef int overflow = 0
        cdef double value
        if not (doubles or self.kind is int and torch.get_default_dtype() is torch.float32):
            return None
        cdef Field field = new_field(self.plan.pool, (rows,), FLOAT64 if doubles else FLOAT32)
        for row in range(rows):
            item = self.objects.items[row]
            if type(item) is float:
                value = PyFloat_AS_DOUBLE(item)
            elif type(item) is int:
                value = <double>PyLong_AsLongLongAndOverflow(item, &overflow)
            else:
                return None
            if overflow or not doubles and isfinite(value) and fabs(value) > FLT_MAX:
                return None
            if doubles:
                (<double *>field.start)[row] = value
            else:
                (<float *>field.start)[row] = <float>value
        return field

    cdef object finish(self, bint bare):
        cdef Field field = self.as_floats() if self.objects is not None and self.plan.stock_handlers else None
        return Column.finish(self, bare) if field is None else self.plan.result(field, bare)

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
        if self.are_tensors:
            return list(rows.unbind())
        array = rows.numpy()
        return [array[row, ...] for row in range(len(array))]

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
            else:
                self.column.objects.restore()
            rows = self.column.objects.items if whole is None else whole.unbind()
            self.items = [as_subclass(row, *it) if it else row for row, it in zip(rows, self.wrappers)]
        self.restore()
        self.plan.holds_tensors = True
        with placement.stacking(self.plan.pool, self.items, whole):
            result = fallback.collate_in_torch(self.items, self.path, self.plan.labels)
        if whole is None and isinstance(result, torch.Tensor):
            with without_subclasses():
                self.plan.nbytes += result.nbytes
        return result


cdef bint is_unwrappable(object item) except -1:
    if not (isinstance(item, Tensor) and is_ordinary_subclass(type(item))):
        return False
    with without_subclasses():
        return not item.requires_grad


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
    if plan.has_mode:
        return new_objects(plan, path, False)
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
    if looks_channels_last(view) and get_worker_info() is None:  # torch's workers stack in C order
        if 1 in first.shape:  # torch's strides for such an axis follow no rule of ours
            return new_objects(plan, path, False)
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
