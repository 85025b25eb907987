"""The executor of supervised worker processes. Linux only."""
