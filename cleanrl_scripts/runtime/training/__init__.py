"""One call of a script's `main`, from its flags to its last file."""
