"""The RL algorithms that train a policy, one in each file, and what they share."""
