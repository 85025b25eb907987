"""The drop-in under accelerate, and under the Trainer of transformers."""

import functools

from slabloader import moved
from slabloader.integrations.huggingface import TrainerMixin, prepare

__all__ = ["TrainerMixin", "prepare"]

__getattr__ = functools.partial(moved.find, "huggingface")
