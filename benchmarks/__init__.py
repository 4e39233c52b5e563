"""Comparisons with peers. docs/benchmarks.md gives the method and the results."""
