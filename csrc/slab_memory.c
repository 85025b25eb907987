#define _GNU_SOURCE
#include "slab_memory.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <unistd.h>

enum { RESERVE_STEP = 16 << 20 }; /* a signal undoes a whole fallocate call, so each is kept short */

int memory_create(void) { return memfd_create("slabloader", MFD_CLOEXEC); }

bool memory_reserve(int fd, uint64_t offset, uint64_t bytes) {
    struct rlimit limit; /* the kernel would also send SIGXFSZ, which is fatal unless it is ignored */
    if (fd >= 0 && !getrlimit(RLIMIT_FSIZE, &limit) && offset + bytes > limit.rlim_cur) {
        errno = EFBIG;
        return false;
    }
    for (uint64_t done = 0; fd >= 0 && done < bytes;) {
        uint64_t step = bytes - done < RESERVE_STEP ? bytes - done : RESERVE_STEP;
        if (!fallocate(fd, 0, offset + done, step)) done += step;
        else if (errno != EINTR) return false;
    }
    return true;
}

bool memory_punch(int fd, uint64_t offset, uint64_t bytes) {
    while (fd >= 0 && bytes && fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, bytes))
        if (errno != EINTR) return false;
    return true;
}

bool memory_cut_off(int fd, uint64_t offset) {
    struct stat file;
    return !fstat(fd, &file) && ((uint64_t)file.st_size <= offset || !ftruncate(fd, offset));
}

uint64_t memory_in_file(int fd) {
    struct stat file;
    return fstat(fd, &file) ? 0 : (uint64_t)file.st_blocks * 512;
}

void memory_punch_mapped(void *address, uint64_t bytes) { madvise(address, bytes, MADV_REMOVE); }

void *memory_map(int fd, uint64_t offset, uint64_t bytes, bool populate) {
    int flags = fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED | (populate ? MAP_POPULATE : 0);
    void *address = mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, fd, fd < 0 ? 0 : offset);
    if (address == MAP_FAILED) return NULL;
    if (fd < 0 && populate) madvise(address, bytes, MADV_HUGEPAGE);
    return address;
}

void memory_unmap(void *address, uint64_t bytes) { munmap(address, bytes); }

bool process_is_gone(int pid) { return pid > 0 && kill(pid, 0) && errno == ESRCH; }

int guard_open(int fd) {
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    return open(path, O_RDONLY | O_CLOEXEC);
}

bool guard_lock(int guard, int index) {
    struct flock lock = {.l_type = F_RDLCK, .l_whence = SEEK_SET, .l_start = index, .l_len = 1};
    return !fcntl(guard, F_OFD_SETLK, &lock);
}

void *guard_map(int guard) {
    void *mapping = mmap(NULL, 1, PROT_NONE, MAP_SHARED, guard, 0);
    if (guard >= 0) close(guard);
    return mapping == MAP_FAILED ? NULL : mapping;
}

void guard_unmap(void *mapping) { munmap(mapping, 1); }

bool guard_is_locked(int fd, int index) {
    struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = index, .l_len = 1};
    return fcntl(fd, F_OFD_GETLK, &lock) || lock.l_type != F_UNLCK;
}

void *witness_map(int *id) {
    if ((*id = shmget(IPC_PRIVATE, 1, 0600)) < 0) return NULL;
    void *mapping = shmat(*id, NULL, SHM_RDONLY);
    bool is_deleted = !shmctl(*id, IPC_RMID, NULL);
    if (mapping == (void *)-1) return NULL;
    if (is_deleted && witness_is_mapped(*id)) return mapping; /* a kernel might forget the id at once */
    guard_unmap(mapping);
    return NULL;
}

bool witness_is_mapped(int id) {
    struct shmid_ds segment;
    return !shmctl(id, IPC_STAT, &segment) || (errno != EINVAL && errno != EIDRM);
}
