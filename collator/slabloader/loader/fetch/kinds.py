"""Which fetcher a dataset gets."""

from slabloader.loader.config import Config
from slabloader.loader.fetch.concurrent_fetcher import ConcurrentFetcher
from slabloader.loader.fetch.dataset_state import keeps_state
from slabloader.loader.fetch.fetcher import Fetcher
from slabloader.loader.fetch.map_fetcher import MapFetcher
from slabloader.loader.fetch.seeded_fetcher import SeededFetcher
from slabloader.loader.fetch.stateful_map_fetcher import StatefulMapFetcher
from slabloader.loader.fetch.stream_replay import ReplayingStreamFetcher


def fetcher_for(config: Config) -> type[Fetcher]:
    if config.is_stream:
        return ReplayingStreamFetcher
    if config.seeding == "sample":
        return ConcurrentFetcher if config.concurrency > 1 else SeededFetcher
    return StatefulMapFetcher if keeps_state(config) else MapFetcher
