"""A run's folder and its files: what they hold, writing them safely, and reading them back."""
