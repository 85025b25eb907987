"""From indices to one batch. The same code runs in a worker and in the trainer."""
