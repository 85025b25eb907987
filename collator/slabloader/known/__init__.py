"""What we know of datasets and their steps, and may therefore replace by code that gives the same."""
