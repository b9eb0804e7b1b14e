"""Making environments, holding them to their spaces, and adapting them to what an algorithm takes."""
