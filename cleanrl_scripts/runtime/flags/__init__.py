"""Command-line flags: those that the runtime adds, their parsing, their ranges and their secrets."""
