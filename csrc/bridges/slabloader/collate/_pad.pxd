from slabloader.slabs._pool cimport Pool

cdef tuple pad_rows(Pool pool, list items, object pad, tuple path)
