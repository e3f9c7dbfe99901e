"""What trains a policy. Each learner's losses are in its own file."""
