"""Starts, stops and resumes training runs, here or on Slurm."""
