"""How informative the rewards so far have been. SAC's exploration weight decays with it."""

import numpy as np
from jaxtyping import Float

RARE_WEIGHT = 10  # A rare reward is as informative as so many steps of a dense one.
FIRST_STEPS = 250  # Enough to spare most tasks a fit to all their steps.

Rewards = Float[np.ndarray, " steps"]
Controls = Float[np.ndarray, "steps reals"]


def informative_steps(rewards: Rewards, actions: Controls, has_endings: bool) -> float:
    """`min(RARE_WEIGHT * events, steps)`, where an event is a change to a non-median reward.

    A reward that merely goes on counts once, or one lucky start would end all exploration. Where
    episodes terminate, a constant reward is informative too, so every step counts.
    """
    if not has_endings and all(
        _is_control_cost(rewards[:n], actions[:n]) for n in (FIRST_STEPS, None)
    ):
        return 0.0
    usual = np.median(rewards) if len(rewards) else 0
    changed = (rewards != usual) & (np.diff(rewards, prepend=usual) != 0)
    events = len(rewards) if has_endings and usual else np.count_nonzero(changed)
    return float(min(RARE_WEIGHT * events, len(rewards)))


def _is_control_cost(rewards: Rewards, actions: Controls) -> bool:
    """A cost on the actions' size differs at each step, and yet tells nothing of any goal."""
    sizes = np.hstack(
        [np.ones((len(actions), 1)), np.abs(actions), np.square(actions, dtype=float)]
    )
    if not actions.size or len(rewards) <= sizes.shape[1] or not np.ptp(rewards):
        return False
    weights, tolerance = np.linalg.lstsq(sizes, rewards)[0], 1e-4 * np.ptp(rewards)
    exact = np.abs(rewards - sizes @ weights).max() < tolerance
    return bool(exact and rewards.max() < weights[0] + tolerance)
