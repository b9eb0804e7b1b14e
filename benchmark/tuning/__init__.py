"""Hyperparameter search on Optuna, with the workers of a sweep and the verdict of a report."""
