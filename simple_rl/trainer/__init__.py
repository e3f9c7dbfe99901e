"""The supervised trainer. It knows nothing of RL."""
