"""Sweeps and regression reports. Nothing here imports torch or JAX."""
