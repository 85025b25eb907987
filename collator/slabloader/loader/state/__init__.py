"""A resume repeats what the loader did, and checks that it came out the same.

**Generators.** The state holds the loader's and the sampler's own, each worker's three global ones, and those
that the dataset holds. It also holds those of the trainer's global generators that the loader draws from, and
resuming sets them: all three without workers, and torch's if the loader has no `generator`. One that you
restored yourself beforehand, or have seeded since `load_state_dict`, is left alone.

**Samplers.** The sampler is run again from its generators, and the delivered indices are passed over. If the
last delivered batch comes out differently, that is an error. A sampler with `state_dict` and
`load_state_dict`, on itself or on its iterator, is run from a recent state instead. One that does not repeat
itself goes on from its state at the save, with the batches that had been drawn ahead.

**Datasets.** A map-style dataset's `state_dict()` is saved for each worker, at least every 64 batches. So is
that of the trainer's copy of any dataset, which `load_state_dict` loads at once.

**Streams.** A replay makes the batches again and compares their checksum with that of the delivered ones. It
reads at least 1,024 bytes of each tensor or array, and about 256 characters of each string and 16 items of
each list. With a collate function it reads four samples of each batch, or the batch if it can read nothing
in those. It runs none of a sample's code. A replay logs its progress after five seconds, and counts as
progress for slabwatch.

A stream's own state may leave out a buffer. So `"auto"` reads the last batch again to check it, and replays
from the start if it differs. If that differs too, it is an error. Augmentations that never repeat look the
same as a wrong order. A `state_dict` that needs arguments counts as none.

A stream's state carries over to the next epoch, with no workers or with persistent ones. Some streams and
samplers go on at a new `iter()`, and others start over. A new process reads and drops up to six samples to
see which kind it has.

**Counts.** A sampler or stream with no state may count its epochs in an attribute of its own. Between epochs,
a resume that finds another count than the saved one is an error. A count that is kept deeper, or in a stream
that has a `set_epoch`, is not seen.

**Other ranks.** Another rank's state gives this rank's own order under a `DistributedSampler` or a sampler
whose order is fixed, with other augmentations. Otherwise it is refused in mid-epoch, and also between epochs
if it holds a state or a generator of that rank's sampler or dataset. Another number of ranks is refused if
the state was saved with `in_order=False`, if the sampler has another seed, and under Lightning.
`len(loader)` stays that of a whole epoch.
"""
