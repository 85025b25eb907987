"""Measures slabloader beside torch and its peers: python -m tools.benchmark --help

This process only imports and builds data. Every measurement runs in a fresh fork, and the forks of
different contenders take turns, so a machine's changes of mood fall on all alike. Only ratios within one
run mean anything.
"""
