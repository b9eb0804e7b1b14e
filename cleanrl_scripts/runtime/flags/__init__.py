"""The flags: those that the runtime adds, their ranges, their secrets, and the command line."""
