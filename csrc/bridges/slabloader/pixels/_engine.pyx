# distutils: sources = csrc/copy.c csrc/pixels/cut.c csrc/pixels/jpeg_decode.c csrc/pixels/jpeg_scan.c csrc/pixels/kernels.c csrc/pixels/kernels_avx2.c csrc/pixels/kernels_avx512.c csrc/pixels/kernels_neon.c csrc/pixels/render.c csrc/pixels/resize.c csrc/pixels/weights.c
# distutils: libraries = dl m
"""Bridge to the image engine. The destination is the caller's word; all that is read is checked here."""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport int32_t, int64_t, uint8_t, uintptr_t

import numpy as np

cnp.import_array()

cdef extern from "pixels/jpeg_decode.h" nogil:
    enum: LONGEST_SIDE, MOST_CHANNELS
    ctypedef struct image:
        const uint8_t *base
        int64_t height, width, channels, line_step, pixel_step, channel_step
    ctypedef struct jpeg_file:
        int64_t height, width, channels
        bint can_crop, has_metadata, has_a_tail
    bint jpeg_scan(jpeg_file *, const uint8_t *, size_t)
    bint jpeg_starts(const jpeg_file *)
    const char *jpeg_borrow(const char *)

cdef extern from "pixels/render.h" nogil:
    enum: ROW_NOT_DECODED, ROW_WITHOUT_MEMORY
    ctypedef struct filter_kind "filter":
        bint is_bicubic, is_short
    ctypedef struct resize_method:
        filter_kind filter
        int order
    ctypedef struct cut_format:
        int64_t channels, item_bytes
        bint channels_last
        int padding
        const uint8_t *fill
        const void *table
    ctypedef struct row_format:
        int64_t height, width
        cut_format cut
        resize_method method
    ctypedef struct plan_row:
        int32_t source, top, left, height, width, resized_height, resized_width, window_top, window_left, flips
    ctypedef struct row_job:
        plan_row plan
        const jpeg_file *file
        image pixels
        int outcome
    void render_rows(char *, const row_format *, row_job *, size_t, size_t, int)

cdef enum:
    RELEASE_GIL_ITEMS = 1 << 20  # Winning it back from a busy thread takes 5 ms.
    ALL_FLIPS = 15

# Both are in the order of the enums in C.
PADDINGS = ("constant", "edge", "reflect", "symmetric")
VERTICAL_FIRST = ("never", "if tall", "if shrinking more")

cdef bint has_library = False


def borrow_libjpeg(bytes path):
    global has_library
    cdef const char *fault = NULL
    if not has_library:
        fault = jpeg_borrow(path)
    has_library = fault == NULL
    return None if has_library else fault.decode()


def scan_jpeg(bytes data not None):
    cdef Jpeg jpeg = Jpeg.__new__(Jpeg)
    jpeg.data = data
    if not has_library or not jpeg_scan(&jpeg.file, data, len(data)):
        return None
    jpeg.height, jpeg.width, jpeg.channels = jpeg.file.height, jpeg.file.width, jpeg.file.channels
    jpeg.has_metadata, jpeg.has_a_tail = jpeg.file.has_metadata, jpeg.file.has_a_tail
    return jpeg


cdef one_image(source, tuple shape, row, Resizer resizer):
    """The pixels of one row of a plan, as [H, W, C], or None."""
    renderer = Renderer(shape, channels_last=True, resizer=resizer)
    cdef cnp.ndarray pixels = np.empty((shape[1], shape[2], shape[0]), np.uint8)
    return None if renderer.write([source], np.array([row], np.int32), <uintptr_t>cnp.PyArray_DATA(pixels)) else pixels


cdef tuple inside(box, height, width):
    top, left, tall, wide = (0, 0, height, width) if box is None else box
    if not (0 <= top < top + tall <= height and 0 <= left < left + wide <= width):
        raise ValueError(f"the box {top, left, tall, wide} is not inside an image of {height, width}")
    return top, left, tall, wide


@cython.final
cdef class Jpeg:
    cdef jpeg_file file  # It points into `data`.
    cdef readonly bytes data
    cdef readonly int height, width, channels
    cdef readonly bint has_metadata, has_a_tail

    def is_infallible(self):
        return self.file.can_crop and jpeg_starts(&self.file)

    def decode(self, box=None):
        top, left, height, width = inside(box, self.height, self.width)
        row = 0, top, left, height, width, height, width, 0, 0, 0
        return one_image(self, (self.channels, height, width), row, None)


@cython.final
cdef class Resizer:
    cdef resize_method method

    def __init__(self, *, bint is_bicubic, bint is_short, vertical_first):
        self.method.filter = filter_kind(is_bicubic, is_short)
        self.method.order = VERTICAL_FIRST.index(vertical_first)

    def resize(self, pixels, size, window=None):
        height, width, channels = pixels.shape
        top, left, tall, wide = inside(window, size[0], size[1])
        row = 0, 0, 0, height, width, size[0], size[1], top, left, 0
        return one_image(pixels, (channels, tall, wide), row, self)


cdef inline bint is_size(int64_t size) noexcept:
    return 0 < size <= LONGEST_SIDE


cdef inline bint is_position(int64_t position) noexcept:
    return -LONGEST_SIDE <= position <= LONGEST_SIDE


cdef image view_of(array, int dimensions) except *:
    """Of the last three dimensions."""
    if not cnp.PyArray_Check(array) or cnp.PyArray_TYPE(array) != cnp.NPY_UINT8 or cnp.PyArray_NDIM(array) != dimensions:
        raise ValueError("sources must be Jpegs and uint8 arrays of [H, W, C], or one such array of [N, H, W, C]")
    cdef cnp.npy_intp *shape = cnp.PyArray_DIMS(array) + dimensions - 3
    cdef cnp.npy_intp *steps = cnp.PyArray_STRIDES(array) + dimensions - 3
    return image(<const uint8_t *>cnp.PyArray_DATA(array), shape[0], shape[1], shape[2], steps[0], steps[1], steps[2])


@cython.final
cdef class Renderer:
    cdef row_format format  # It points into `table` and `fill`.
    cdef cnp.ndarray table
    cdef bytes fill
    cdef bint can_resize
    cdef readonly size_t row_bytes

    def __cinit__(self, shape, *, table=None, bint channels_last=False, Resizer resizer=None, padding="constant",
                  fill=None):
        cdef cut_format *cut = &self.format.cut
        cut.channels, self.format.height, self.format.width = shape
        if not (0 < cut.channels <= MOST_CHANNELS and is_size(self.format.height) and is_size(self.format.width)):
            raise ValueError(f"a row cannot have the shape {tuple(shape)}")
        if padding not in PADDINGS:
            raise ValueError(f"padding must be one of {PADDINGS}, not {padding!r}")
        self.fill = bytes(cut.channels) if fill is None else bytes(list(fill))
        if len(self.fill) != cut.channels:
            raise ValueError(f"fill must have {cut.channels} bytes, not {len(self.fill)}")
        cut.channels_last, cut.padding, cut.fill, cut.item_bytes = channels_last, PADDINGS.index(padding), self.fill, 1
        if table is not None:
            self.table = table = np.array(table, order="C")
            if table.shape != (cut.channels, 256) or table.itemsize not in (1, 2, 4, 8) or table.dtype.hasobject:
                raise ValueError(f"the table must be [{cut.channels}, 256] numbers, not {table.shape} of {table.dtype}")
            cut.table, cut.item_bytes = cnp.PyArray_DATA(self.table), table.itemsize
        if resizer is not None:
            self.can_resize, self.format.method = True, resizer.method
        self.row_bytes = cut.channels * self.format.height * self.format.width * cut.item_bytes

    cdef check(self, row_job *job, size_t at):
        cdef plan_row *plan = &job.plan
        if not (is_size(plan.height) and is_size(plan.width) and is_size(plan.resized_height)
                and is_size(plan.resized_width) and is_position(plan.top) and is_position(plan.left)
                and is_position(plan.window_top) and is_position(plan.window_left) and 0 <= plan.flips <= ALL_FLIPS):
            raise ValueError(f"row {at} of the plan is out of range: {job.plan}")
        if not self.can_resize and (plan.height != plan.resized_height or plan.width != plan.resized_width):
            raise ValueError(f"row {at} of the plan resizes, but the renderer has no resizer")
        if not (job.pixels.height and job.pixels.width and job.pixels.channels in (1, self.format.cut.channels)):
            shape = job.pixels.height, job.pixels.width, job.pixels.channels
            raise ValueError(f"row {at} cannot take {self.format.cut.channels} channels from a source of {shape}")

    cdef int64_t prepare(self, row_job *jobs, sources, const plan_row *plan, size_t count) except -1:
        """Returns roughly how many bytes will be read."""
        cdef bint is_stack = cnp.PyArray_Check(sources)
        cdef image first = view_of(sources, 4) if is_stack else image(NULL, 0, 0, 0, 0, 0, 0)
        cdef int64_t available = len(sources), reads = 0
        cdef row_job *job
        cdef size_t at
        for at in range(count):
            job = &jobs[at]
            job.plan, job.file, job.pixels = plan[at], NULL, first
            if not 0 <= job.plan.source < available:
                raise ValueError(f"row {at} of the plan takes source {job.plan.source} of {available}")
            if is_stack:
                job.pixels.base += job.plan.source * cnp.PyArray_STRIDE(sources, 0)
            elif type(source := sources[job.plan.source]) is Jpeg:
                job.file, reads = &(<Jpeg>source).file, RELEASE_GIL_ITEMS
                job.pixels = image(NULL, job.file.height, job.file.width, job.file.channels, 0, 0, 0)
            else:
                job.pixels = view_of(source, 3)
            self.check(job, at)
            reads += min(<int64_t>job.plan.height * job.plan.width * job.pixels.channels, RELEASE_GIL_ITEMS)
        return reads

    def write(self, sources, cnp.ndarray plan not None, uintptr_t address, *, size_t batch_bytes=0, int threads=1):
        if cnp.PyArray_TYPE(plan) != cnp.NPY_INT32 or plan.ndim != 2 or plan.shape[1] * 4 != sizeof(plan_row):
            raise ValueError(f"a plan must be int32 of [rows, {sizeof(plan_row) // 4}]")
        if not cnp.PyArray_ISCARRAY_RO(plan):
            plan = np.array(plan, np.int32, order="C")
        if not cnp.PyArray_Check(sources):
            sources = tuple(sources)  # Another thread cannot take a source out of this.
        cdef size_t at, count = plan.shape[0]
        cdef row_job *jobs = <row_job *>PyMem_Malloc(count * sizeof(row_job))
        if jobs == NULL:
            raise MemoryError
        try:
            reads = self.prepare(jobs, sources, <const plan_row *>cnp.PyArray_DATA(plan), count)
            if max(<size_t>reads, count * self.row_bytes // self.format.cut.item_bytes) < RELEASE_GIL_ITEMS:
                render_rows(<char *>address, &self.format, jobs, count, batch_bytes, 1)
            else:
                with nogil:
                    render_rows(<char *>address, &self.format, jobs, count, batch_bytes, max(threads, 1))
            for at in range(count):
                if jobs[at].outcome == ROW_WITHOUT_MEMORY:
                    raise MemoryError(f"no memory to render row {at}: {jobs[at].plan}")
            return [at for at in range(count) if jobs[at].outcome == ROW_NOT_DECODED]
        finally:
            PyMem_Free(jobs)
