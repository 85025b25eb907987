/* The jobs that a trainer has posted, from which its workers help themselves.
 *
 * There is no lock. Only the trainer posts and frees, and a worker claims by one compare-and-swap:
 *
 *     free -> posted -> claimed by worker k -> free, or posted again once k has died
 *
 * The claim names the worker, so one that is killed at any instant takes no job with it. The state also has
 * the job's serial number, so a claim cannot land on a slot that has been reused meanwhile.
 *
 * A worker says that it rests before it looks for the last time, and the trainer posts before it looks for
 * those that rest. Those accesses are sequentially consistent, so at least one of the two sees the other. The
 * store that posts a job also publishes its other words and its description, and the claim acquires them. */
#ifndef WORK_TABLE_H
#define WORK_TABLE_H

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    _Atomic int64_t state;
    _Atomic int64_t priority;     /* the lowest is claimed first, and among equals the oldest */
    _Atomic int64_t offset, size; /* of its description, in the table's file */
    _Atomic int64_t rests;        /* not about this slot: whether the worker of this number waits for a word */
} work_slot;

typedef struct {
    _Atomic int64_t used;
    _Atomic int64_t awaited; /* the priority of the batch that the trainer needs next */
    work_slot slots[];
} work_table;

void work_post(work_table *table, int slot, int64_t serial, int64_t priority, int64_t offset, int64_t size);
/* Frees a slot that nobody has claimed. False if somebody has. */
bool work_withdraw(work_table *table, int slot);
void work_free(work_table *table, int slot);
/* The worker that has claimed a slot, or -1. */
int work_holder(work_table *table, int slot);

/* The most urgent slot that is posted and not claimed, or -1. */
int work_first(work_table *table);
/* Claims that slot, and returns it. */
int work_claim(work_table *table, int worker);

/* False if there is work after all. */
bool work_rest(work_table *table, int worker);
/* The first worker from `start` on that rests, or -1. With `wakes`, it no longer counts as resting. */
int work_resting(work_table *table, int start, int workers, bool wakes);

#endif
