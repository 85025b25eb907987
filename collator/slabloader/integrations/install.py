"""Puts our iterator under every torch DataLoader, by replacing the one method that makes theirs."""

from typing import Any

import torch.utils.data

from slabloader.loader.dataloader import new_iterator
from slabloader.loader.hooks import Options
from slabloader.torch_internals import STOCK_GET_ITERATOR, replace_get_iterator


def install(*, on_error: str = "raise", sample_timeout: float | str | None = None) -> None:
    """Has every `torch.utils.data.DataLoader` iterate on slabs, under the supervisor."""
    options = Options(on_error=on_error, sample_timeout=sample_timeout)

    def _get_iterator(self: torch.utils.data.DataLoader[Any]) -> Any:
        return new_iterator(self, options)

    replace_get_iterator(_get_iterator)


def uninstall() -> None:
    replace_get_iterator(STOCK_GET_ITERATOR)
