"""How much the rewards so far have said about the task. SAC's exploration decays with it."""

import numpy as np
from jaxtyping import Float

RARE_REWARD_STEPS = 10  # A sparse reward says as much as so many steps of a dense one.
FIRST_STEPS = 250  # Enough to spare most tasks a fit to all their steps.
PATIENCE, CLEAR_RISE = 4000, 0.5  # In steps, and in standard deviations of the reward.
UNEXPLAINED = 1e-3  # The share of a control cost's variance that may be noise.

Rewards = Float[np.ndarray, " steps"]
Controls = Float[np.ndarray, "steps reals"]


def informative_steps(rewards: Rewards, actions: Controls, has_endings: bool) -> int:
    """None while the reward is a constant or a control cost, unless an episode has terminated."""
    if not has_endings and all(
        _says_nothing(rewards[:n], actions[:n]) for n in (FIRST_STEPS, None)
    ):
        return 0
    usual = 0 if has_endings else np.median(rewards)  # Where episodes end, any reward adds up.
    return min(len(rewards), RARE_REWARD_STEPS * int(np.count_nonzero(rewards != usual)))


def guidance(rewards: Rewards, actions: Controls, has_endings: bool) -> float:
    """How far the reward can be left to lead, from 0 to 1. It must have been dense from the start,
    and unless the run is young, its last third must be above its first.
    """
    first, third = slice(FIRST_STEPS), len(rewards) // 3
    dense = informative_steps(rewards[first], actions[first], has_endings)
    density = dense / max(len(rewards[first]), 1)
    if len(rewards) <= PATIENCE:
        return density
    rise = rewards[-third:].mean() - rewards[:third].mean()
    return density * float(np.clip(rise / (CLEAR_RISE * rewards.std() or 1), 0, 1))


def _says_nothing(rewards: Rewards, actions: Controls) -> bool:
    """A cost on the actions' size differs at each step, and yet tells of no goal."""
    if (rewards == rewards[:1]).all():
        return True
    sizes = np.column_stack([np.ones(len(actions)), np.abs(actions), actions**2])
    weights = np.linalg.lstsq(sizes, rewards)[0]
    fits = (rewards - sizes @ weights).var() < UNEXPLAINED * rewards.var()
    return bool(fits and rewards.mean() < weights[0])
