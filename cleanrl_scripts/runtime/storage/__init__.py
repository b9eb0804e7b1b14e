"""A run's folder and the files in it: what they hold, writing them safely, and reading them back."""
