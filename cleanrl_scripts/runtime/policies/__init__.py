"""Turns an agent or a model file into a policy that takes the environment's own observations."""
