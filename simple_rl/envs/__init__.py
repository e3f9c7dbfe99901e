"""Real envs: making them, stepping them, and their spaces as arrays. No JAX here."""
