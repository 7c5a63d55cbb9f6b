"""Servers and settings that the tests and the benchmarks share. None of it is installed."""
