"""The drop-in under accelerate, and under the Trainer of transformers."""

from slabloader.integrations.huggingface import TrainerMixin, _Courier, _Dispatcher, _Shard, prepare

__all__ = ["TrainerMixin", "prepare"]

_NAMED_BY_STORED_PICKLES = _Courier, _Dispatcher, _Shard
