"""What we know of datasets and their steps, and may therefore replace by code that gives the same.

    planning      asks each kind of plan in turn, and is all that the loader calls
    gather        datasets that index arrays
    pictures      datasets that decode or index pictures, and give them to a chain of steps
    arrow         Hugging Face's datasets, whose numbers lie in Arrow tables
    collation     collate functions
    calls         single functions under any dataset, with entries in `pillow`, `colours` and `runs`
    torchvision   what we know of that library: one small entry of the registry for each class
                  timm, transformers and pyg are the same

A plan is made from facts that a Guard has confirmed, and holds only while they do. Whatever is not sure to
equal the library's own result raises Declined, whose text the user reads in the report.
"""

from slabloader.known import arrow, colours, pillow, pyg, runs, timm, torchvision, transformers  # noqa: F401  They fill the registry.
