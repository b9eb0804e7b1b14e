"""Evaluates a policy, and records or renders its episodes."""
