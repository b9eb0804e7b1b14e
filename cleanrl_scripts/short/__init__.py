"""The short edition: each algorithm, whole, in a file that imports nothing of ours."""
