"""The run directory and what keeps it whole. Importing this floor does not import JAX."""
