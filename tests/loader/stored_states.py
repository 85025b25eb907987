"""The loaders whose states are kept as fixtures. Run as a module, it adds those of a new version."""

import itertools
import json
from pathlib import Path

from torch.utils.data import DistributedSampler

from slabloader import DataLoader
from tests.loader import zoo
from tests.loader.datasets import Augmented, CountingStream, StatefulSampler, StatefulStream, Stream
from tests.loader.helpers import seed_all, seeded

FIXTURES = Path(__file__).parent / "fixtures"


# Each with the number of batches after which it was saved, over any epochs, and its first format version.
LOADERS = {
    "map": (lambda: DataLoader(Augmented(), 4, True, num_workers=2, generator=seeded()), 3, 1),
    "stream": (lambda: DataLoader(StatefulStream(), 4, num_workers=2, generator=seeded()), 3, 1),
    "sampler": (lambda: DataLoader(Augmented(), 4, sampler=StatefulSampler(True), generator=seeded()), 3, 1),
    "short-batch": (lambda: DataLoader(range(14), 4, sampler=StatefulSampler(False), num_workers=1), 4, 1),
    "later-epoch": (lambda: DataLoader(CountingStream(7), 4, num_workers=1, persistent_workers=True), 3, 1),
    "replayed": (lambda: DataLoader(Stream(), 4, num_workers=1), 2, 1),
    "generators": (lambda: DataLoader(zoo.HoldsGenerators(), 4, num_workers=1), 2, 2),
    "dataset": (lambda: DataLoader(zoo.CountsItsLoads(), 4, num_workers=1), 2, 2),
    "sample": (
        lambda: DataLoader(zoo.HoldsGenerators(), 4, True, generator=seeded(), seeding="sample"),
        13,
        2,
    ),
    "ranks": (
        lambda: DataLoader(range(40), 4, sampler=DistributedSampler(range(40), 2, 1), num_workers=1),
        2,
        2,
    ),
}


def batches_of(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))


def main():
    for name, (make, done, first_version) in LOADERS.items():
        seed_all()
        loader = make()
        list(itertools.islice(batches_of(loader), done))
        state = loader.state_dict()
        path = FIXTURES / f"state-{state['version']}-{name}.json"
        if state["version"] >= first_version and not path.exists():
            path.write_text(json.dumps(state, indent=1) + "\n")


if __name__ == "__main__":
    main()
