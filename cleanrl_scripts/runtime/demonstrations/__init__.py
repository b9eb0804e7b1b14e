"""--demonstrations: learning from a Minari data set beside the replay buffer."""
