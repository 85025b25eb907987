"""Gives fast calls to the loaders that keep their own iterator, through torch's fetchers, which they use."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from slabloader.integrations import patches
from slabloader.known.calls import Calls
from slabloader.loader.hooks import Options
from slabloader.torch_internals import FETCHERS, is_torchs_own, not_compiled

_calls: "weakref.WeakKeyDictionary[Any, Calls]" = weakref.WeakKeyDictionary()
# A fetcher does not know its loader. So each gets the options of the iterator that was begun last, which a
# forked worker inherits. They are None for an iterator that must be left alone.
_options: Options | None = None


def expect(options: Options | None) -> None:
    global _options
    _options = options


def speed_up(options: Options) -> None:
    expect(options)
    for kind in FETCHERS:
        if is_torchs_own(kind.fetch) and is_torchs_own(kind.__init__):
            patches.replace(kind, "__init__", _noting)
            patches.replace(kind, "fetch", _running)


def _noting(theirs: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(theirs)
    def __init__(fetcher: Any, *arguments: Any, **keywords: Any) -> None:
        if _options is not None and type(fetcher) in FETCHERS:
            _calls[fetcher] = Calls(_options.fast_samples, _options.cache and _options.cache.pixels)
        theirs(fetcher, *arguments, **keywords)

    return __init__


def _running(theirs: Callable[..., Any]) -> Callable[..., Any]:
    @not_compiled
    @functools.wraps(theirs)
    def fetch(fetcher: Any, possibly_batched_index: Any) -> Any:
        if type(fetcher) not in FETCHERS or (calls := _calls.get(fetcher)) is None:
            return theirs(fetcher, possibly_batched_index)
        return calls.run(theirs, fetcher, possibly_batched_index)

    return fetch
