"""The path by which stored pickles name BadSample."""

from slabloader.loader.report.bad_samples import BadSample

__all__ = ["BadSample"]
