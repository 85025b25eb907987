"""`ArrayDataset` and `Convert`: columns of numbers, and the kernels that gather their rows."""
