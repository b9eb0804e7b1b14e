"""torch and JAX, behind one protocol. Each is imported only for a script that uses it."""
