"""Asks the operating system for the native path, the signal gate, and the limits on memory and CPUs."""
