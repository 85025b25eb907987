"""Spares the Pythons that tests start the collector's passes over torch, a third of their time."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
