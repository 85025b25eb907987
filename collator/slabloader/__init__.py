"""A fast, supervised data loader for PyTorch."""
