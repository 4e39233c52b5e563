"""Measuring an engine against a baseline: one comparison, one gate, one timer, and the results."""
