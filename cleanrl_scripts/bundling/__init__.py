"""The parts of the bundler: reading source files, what it knows of our scripts, and putting one together."""
