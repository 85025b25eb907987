"""An executor decides what is loaded next, and where."""
