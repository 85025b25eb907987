"""Which fetcher a dataset gets."""

from slabloader.datasets.protocols import reads_batches
from slabloader.loader.config import Config
from slabloader.loader.fetch.fast import gives_whole_batches
from slabloader.loader.fetch.fetcher import Fetcher
from slabloader.loader.fetch.map_fetcher import MapFetcher
from slabloader.loader.fetch.stream_fetcher import StreamFetcher


def fetcher_for(config: Config) -> type[Fetcher]:
    return StreamFetcher if config.is_stream else MapFetcher


def can_fill_in_parts(config: Config) -> bool:
    """Anything else needs the whole batch in one process, or is so quick that it gains nothing."""
    is_ours = config.recipe.fn is None and config.recipe.pad is None and config.batch_transform is None
    return config.batched and is_ours and not (reads_batches(config.dataset) or gives_whole_batches(config))
