"""Which samples come in which order, and with which random numbers."""
