"""Where a replay buffer keeps its images, when a plain array is not the best place."""
