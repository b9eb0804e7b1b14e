"""Off-policy RL scripts, one algorithm to a file, and in `runtime` what surrounds their training."""
