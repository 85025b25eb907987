"""Warnings about dataset bugs that give wrong data and no error. Each module holds one rule.

A rule compares facts, such as two workers' batches or two epochs' numbers. It does not read the program's
code or guess at what it means, and it stays silent where the facts also fit a usual, correct program.

No rule may change a batch or a random draw, call a method of a dataset or a sample, or do work that grows
with the dataset. `base.py` says what a rule is made of, and `runner.py` lists the rules.
"""
