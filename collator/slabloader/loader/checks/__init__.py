"""The loader warns about dataset bugs that give wrong data and no error, and names the fix.

Workers look after each of an epoch's first four batches, then ever more rarely, and at a stream's end. A
process warns once for each class of dataset. A check stays silent where a correct program could look the
same, so silence proves nothing. `SLABLOADER_CHECKS=0` turns them off.

No check calls a method of a dataset or a sample, or does more work for a larger dataset.

**Workers share a file offset.** Two workers read a Python file that was opened before the fork, for writing
too, and hold no lock that works between processes. Files that a C library holds are not seen. A lock that
cannot be asked who has it, such as a manager's, counts as held. In a read-only file each worker has its own
offset, unless the file is unbuffered and the dataset also holds such a lock.

**A generator repeats its numbers.** Two workers draw from the same state in both of their first two batches,
or two epochs of one loader do for other samples.

- The same draws on the same samples pass, since an evaluation wants that. Epochs are not compared for a
  generator that a worker makes on first use.
- In a stream, or in a worker's only batch, equal draws may be meant. There they must show as a float field of
  their own.
- Code that mentions `advance`, `jumped`, `bit_generator` or a setter of state passes. Where it mentions a
  seed, workers must have drawn equally much.
- To tell draws from a new seed, the trainer replays up to `2**28` words, and more than `2**17` only once.

**A stream comes once for each worker.** All workers give the same first batches. Or the stream never asks for
its worker's id, ends at the same place in each, and gives equal items or equal ids.

- A stream that shuffles differently in each worker is not seen. An augmented one needs a field that names
  each sample, and is reported at its end.
- An augmented or very short stream passes if anything could have told it its share, such as a
  `worker_init_fn` or a queue.

**`set_epoch` does not reach persistent workers.** It changed an attribute that the code which loads samples
names, and a worker still has the first epoch's value.

- The search covers 32 objects, and 16 items of a list. Changes inside a dict, a `SimpleNamespace` or a free
  function are not seen, nor is a replaced `Random` or `RandomState` that the worker has drawn from.
- An index that is not a number or a name may carry the epoch, so such a loader passes. So does a `set_epoch`
  that uses shared memory.

**A wrapper's `__getitem__` never runs,** because its `__getattr__` hands on the inner `__getitems__`.

**All workers take turns on one core,** because each inherited that affinity, as under `OMP_PROC_BIND`.

**A worker seems to hang in a pool from before the fork,** whose threads it does not have. Where that can be
proven, the loader raises.
"""
