"""A training run: its settings, its collector and learner, and the schedule over the two."""
