"""Intervals, verdicts and aggregates over groups of runs."""
