"""What frameworks may observe and ask. `integrations/` uses the names here, and the public DataLoader."""

from typing import Any

from slabloader.loader.config import Config, Options, choose_seeding, read_config
from slabloader.loader.fetch.stream_support import BEFORE_LOAD, RECOGNISERS, StreamSupport
from slabloader.loader.report.advice import Machine, advise
from slabloader.loader.report.stats import Stats
from slabloader.loader.runtime import Runtime, runtime_of
from slabloader.loader.sampling.stateful import is_stateful
from slabloader.loader.state.format import is_in_mid_epoch, seal, verify
from slabloader.loader.state.read_ahead import MOST_HELD, Checkpoint

__all__ = [
    "BEFORE_LOAD",
    "MOST_HELD",
    "RECOGNISERS",
    "REGISTERED",
    "Checkpoint",
    "Config",
    "Hooks",
    "Machine",
    "Options",
    "Runtime",
    "Stats",
    "StreamSupport",
    "advise",
    "choose_seeding",
    "is_in_mid_epoch",
    "is_stateful",
    "read_config",
    "runtime_of",
    "seal",
    "verify",
]


class Hooks:
    """Each is called for every loader, so it must first tell whether its framework is the caller."""

    def before_iter(self, loader: Any, runtime: Runtime) -> None:
        pass

    def checkpoint(self, loader: Any, runtime: Runtime) -> dict[str, Any] | None:
        """What state_dict() returns in place of the loader's own state."""
        return None

    def load(self, loader: Any, runtime: Runtime, state: Any) -> bool:
        """True if it has loaded the state in place of load_state_dict()."""
        return False


REGISTERED: list[Hooks] = []
