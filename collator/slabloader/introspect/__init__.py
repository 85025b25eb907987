"""Looks into objects and code that are not ours. Nothing here decides what to do about what it finds."""
