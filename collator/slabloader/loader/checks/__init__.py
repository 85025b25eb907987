"""Warnings about bugs in a dataset that torch keeps quiet about. Each module finds one kind."""
