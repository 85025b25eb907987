"""The proof of a new worker whose predecessor had delivered nothing.

That one may still have taken samples from a queue or a shared folder, and those are gone. Such a stream
begins elsewhere each time. So two forks read its first sample, which leaves this process's dataset as it is.
"""

import os
from typing import Any

from slabloader.introspect.checksum import evidence
from slabloader.loader.fetch.plain_reader import PlainReader
from slabloader.loader.fetch.stream import Stream


def first_sample_repeats(stream: Stream, pinned: Any, reader: PlainReader) -> bool:
    """An empty stream does not pass, since the old worker may have emptied it."""
    found = []
    for _ in range(2):
        found.append(_first_sample(stream, pinned))
        reader.work_on_batch(1)
    return found[0] == found[1] != b""


def _first_sample(stream: Stream, pinned: Any) -> bytes:
    random, (reading, writing) = stream.generators.snapshot(), os.pipe()
    with open(reading, "rb", buffering=0) as answers:
        try:
            if not (pid := os.fork()):
                try:
                    # Python's generator and a library's shuffles are seeded anew in a fork.
                    stream.generators.restore(random)
                    stream.state.support.pin_order(pinned, False)
                    os.write(writing, _describe_first(stream.config.dataset))
                finally:
                    os._exit(0)
        finally:
            os.close(writing)
        answer = answers.read(256)
    os.waitpid(pid, 0)
    return answer


def _describe_first(dataset: Any) -> bytes:
    try:
        for sample in dataset:
            known = evidence("a bad sample" if sample is None else sample)
            return b"" if known is None else b"%d" % known
    except Exception as error:
        return type(error).__name__.encode()
    return b""
