"""The compiled engine. Outside Linux these names are None, and their users keep to stock code."""

from typing import TYPE_CHECKING

from slabloader.system.native import NATIVE

if TYPE_CHECKING or NATIVE:
    from slabloader.pixels import _planes as planes
    from slabloader.pixels._engine import Jpeg, Renderer, Resizer, borrow_libjpeg, scan_jpeg
else:
    Jpeg = Renderer = Resizer = borrow_libjpeg = planes = scan_jpeg = None

__all__ = ["Jpeg", "Renderer", "Resizer", "borrow_libjpeg", "planes", "scan_jpeg"]
