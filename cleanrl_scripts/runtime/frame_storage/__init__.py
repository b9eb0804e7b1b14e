"""Storage for a replay buffer's frames: compressed, on the GPU, or in a plain array."""
