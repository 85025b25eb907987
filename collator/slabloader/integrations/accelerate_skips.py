"""Refuses a resume by accelerate that would repeat batches. It imports no framework."""

from typing import Any

from slabloader import messages


def refuse_repeats(loader: Any, on_error: str) -> None:
    """skip_first_batches may have built this loader. That skips in the sampler, ahead of any loading.

    On several ranks a batch that is dropped whole is an error, so there the count is always right.
    """
    if on_error != "skip" or messages.is_distributed():
        return
    for sampler in (loader.batch_sampler, loader.sampler):
        kind = type(sampler)
        if (kind.__module__, kind.__name__) == ("accelerate.data_loader", "SkipBatchSampler") and (
            sampler.skip_batches
        ):
            raise ValueError(
                "skip_first_batches, by which the Trainer resumes too, cannot tell how many batches "
                'on_error="skip" has dropped whole, and would repeat one for each of those. Resume with the '
                'loader\'s state_dict() where you can. Or use on_error="replace", which drops none: this '
                "resume then repeats as many batches as the saved epoch had dropped, and no later one does."
            )
