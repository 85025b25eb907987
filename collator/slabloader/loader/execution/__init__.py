"""A scheduler decides what is loaded next, and an executor where."""
