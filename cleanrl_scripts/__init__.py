"""Standalone off-policy RL scripts. Each module is one whole algorithm and imports none of the others."""
