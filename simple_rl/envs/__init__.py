"""Real envs: making them, and stepping them in this process, in workers or on Ray. No JAX."""
