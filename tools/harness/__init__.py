"""Runs servers and `forebay` on this machine, for tests and benchmarks.

All but `kubernetes` need only the standard library.
"""
