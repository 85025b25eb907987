"""This package holds the pool, its leases, pinning, and the way in which a slab crosses processes.

A lease keeps one slab out of use. It hangs on the tensor's storage, because slices, `.numpy()`, DLPack
exports and autograd all outlive the tensor.

A child that is forked while a batch is held may read it after the parent has dropped it. So before any fork
the pool takes a file lock for each held slab, tied to a mapping that only the child keeps. The kernel
releases them when the child and its descendants have ended or called exec. A pipe could tell the same, but a
child that closes all its descriptors would look dead. Without such locks a deleted System V segment serves,
and without that the slabs are never reused.

Closing a pool punches its free ranges out of the file, since closing alone would free nothing while a forked
child has the file open.
"""
