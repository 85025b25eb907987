cdef extern from "convert.h" nogil:
    ctypedef struct convert_steps:
        const char *divide
        const char *mean
        const char *std
        const char *table
    ctypedef void (*convert_kernel)()
    ctypedef struct conversion:
        convert_kernel kernel
        convert_steps steps
        size_t item_bytes
        bint per_channel
    convert_kernel convert_by_arithmetic(const char *, const char *)
    convert_kernel convert_by_table(size_t)
