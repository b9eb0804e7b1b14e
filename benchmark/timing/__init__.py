"""Measures speed, memory and device syncs."""
