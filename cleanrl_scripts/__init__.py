"""Standalone off-policy RL scripts: the full editions here, and in `short` the algorithms they are built from."""
