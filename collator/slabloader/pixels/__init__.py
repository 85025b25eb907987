"""The image engine: from a JPEG's bytes, or from pixels, to finished rows that equal the stock libraries'.

`plan.py` says what a row shows, and `_engine.pyi` how it is rendered. The engine draws no random number and
knows no dataset. The decoder and each resizer prove themselves against the installed library before their
first use. The last pass needs no proof, since it only moves bytes through a table that the caller has made.
"""

from slabloader.pixels.backend import Jpeg, Renderer, Resizer
from slabloader.pixels.jpeg import infallible_jpeg, open_jpeg, why_no_decoder
from slabloader.pixels.proof import Unproven
from slabloader.pixels.resizers import resizer

__all__ = [
    "Jpeg",
    "Renderer",
    "Resizer",
    "Unproven",
    "infallible_jpeg",
    "open_jpeg",
    "resizer",
    "why_no_decoder",
]
