"""Sweeps of thread counts and part sizes, from which the defaults are chosen."""
