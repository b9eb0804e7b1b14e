"""From an agent or a model file to a policy, and playing episodes with it."""
