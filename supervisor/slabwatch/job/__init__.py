"""Whole jobs under `slabwatch run`. Linux only. docs/supervision.md has the whole picture."""
