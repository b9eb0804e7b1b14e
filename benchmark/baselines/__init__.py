"""Stable-Baselines3 and SBX, set up from the flags of our scripts."""
