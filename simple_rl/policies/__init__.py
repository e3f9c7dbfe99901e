"""Policies: their networks, how they act, and their file."""
