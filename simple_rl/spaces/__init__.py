"""Observation and action spaces: as flat arrays, as frames, and with their limits. No JAX."""
