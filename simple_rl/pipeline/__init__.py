"""The epoch driver and its modes."""
