"""The presets, as gin files."""
