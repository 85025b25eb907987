/* The Linux calls behind a pool. An fd of -1 means private memory. Failures leave errno set. */
#ifndef SLAB_MEMORY_H
#define SLAB_MEMORY_H

#include <stdbool.h>
#include <stdint.h>

int memory_create(void);
/* Allocates the pages now, so that a shortage is an error here and never a SIGBUS later.
 * EFBIG means that the range ends past the limit on file sizes. */
bool memory_reserve(int fd, uint64_t offset, uint64_t bytes);
/* False where the kernel makes no holes, as in a sandbox. Then only the file's end can be given back. */
bool memory_punch(int fd, uint64_t offset, uint64_t bytes);
bool memory_cut_off(int fd, uint64_t offset);
/* If this is refused, the pages go with the file's last mapping. */
void memory_punch_mapped(void *address, uint64_t bytes);
uint64_t memory_in_file(int fd);
void *memory_map(int fd, uint64_t offset, uint64_t bytes, bool populate);
void memory_unmap(void *address, uint64_t bytes);
bool process_is_gone(int pid);

/* A fork guard tells whether a forked child may still read a slab.
 *
 * Before the fork we open the file again, lock one byte per held slab through that description,
 * map it, and close the descriptor. The locks then last as long as the mapping, which the parent
 * drops and every descendant inherits until it exits or execs. A pipe would do the same, but a
 * child that closes all its descriptors would look dead, and each fork would cost us one. */
int guard_open(int fd);
bool guard_lock(int guard, int index);
void *guard_map(int guard);
void guard_unmap(void *mapping);
bool guard_is_locked(int fd, int index);

/* The guard for a kernel without such locks: a System V segment that is deleted already, and so exists only
 * while it is mapped. It is the second choice because a process that is killed inside this call leaves the
 * empty segment behind. guard_unmap() drops it. */
void *witness_map(int *id);
bool witness_is_mapped(int id);

#endif
