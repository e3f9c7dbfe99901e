"""Policies and the learners that improve them. To a learner, an env is two pure functions."""
