"""Chooses between the compiled collator and the portable one."""

from typing import TYPE_CHECKING

from slabloader.system.native import NATIVE

if TYPE_CHECKING or NATIVE:
    from slabloader.collate._builder import Builder
    from slabloader.collate._columns import stack_natively
else:
    from slabloader.collate.portable import Builder, stack_natively

__all__ = ["Builder", "stack_natively"]
