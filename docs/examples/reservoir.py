"""The reward of reservoir.gin."""


def bill(observation, action, next_observation):
    return -0.5 * observation["price"] * action["pump"]  # A row is half an hour.
