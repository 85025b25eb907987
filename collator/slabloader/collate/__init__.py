"""Samples into slabs: the Collator, the layout of a batch, and padding."""
