"""One call of `main`, from its flags to its last file."""
