"""Benchmarks: `make bench`. Every result is checked, and every ratio is between figures of one run."""
