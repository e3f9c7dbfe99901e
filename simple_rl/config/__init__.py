"""From gin files to checked settings."""
