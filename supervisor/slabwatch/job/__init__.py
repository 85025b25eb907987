"""Whole jobs under `slabwatch run`: a runner, its supervisor, and the command. Linux only.

On a terminal the command joins the runner's process group, so the kernel delivers Ctrl-C, Ctrl-Z and input as
it would without slabwatch. A command can then end of a Ctrl-C before the runner has woken to report it. So
the supervisor sends the runner a marker signal, and judges the ending only when that has come back.
"""
