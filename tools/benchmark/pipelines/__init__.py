"""The headline suite: unchanged pipelines of real libraries, with and without `slabloader run`.

trainer.py and the recipes run on both sides, so they must not import slabloader.
"""
