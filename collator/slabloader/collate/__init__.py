"""Turns samples into batches in slabs. It has the Collator, the layout of a batch, and padding."""
