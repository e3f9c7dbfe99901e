"""The run directory, and the formats of what lies in it."""
