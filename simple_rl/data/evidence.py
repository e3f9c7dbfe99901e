"""How much the rewards so far have shown of what pays. A learner explores until they have."""

import numpy as np
from jaxtyping import Float

RARE_WORTH = 10  # A rare reward tells as much as so many steps of a dense one.
FITTED_STEPS, EXACT = 250, 1e-4

Rewards = Float[np.ndarray, " steps"]
Actions = Float[np.ndarray, "steps reals"]


def evidence(rewards: Rewards, actions: Actions, has_endings: bool) -> float:
    """Where most steps pay alike, only the others count, unless an ending makes each one matter."""
    rewards = without_effort(rewards, actions)
    usual = np.median(rewards) if len(rewards) else 0
    telling = len(rewards) if has_endings and usual else np.count_nonzero(rewards != usual)
    return float(min(RARE_WORTH * telling, len(rewards)))


def without_effort(rewards: Rewards, actions: Actions) -> Rewards:
    """A cost on the actions' size differs at each step, and yet tells nothing of any goal.

    It is taken out where it is all that moved the first rewards.
    """
    first = rewards[:FITTED_STEPS]
    if len(first) < FITTED_STEPS or not actions.size or not (tolerance := EXACT * np.ptp(first)):
        return rewards
    sizes = _sizes(actions[:FITTED_STEPS])
    weights = np.linalg.lstsq(sizes, first)[0]
    fitted = sizes @ weights
    if np.abs(first - fitted).max() > tolerance or fitted.max() > weights[0] + tolerance:
        return rewards
    rest = rewards - _sizes(actions)[:, 1:] @ weights[1:]
    usual = weights[0] if abs(weights[0]) > tolerance else 0
    return np.where(np.abs(rest - usual) > 2 * tolerance, rest, usual)


def _sizes(actions: Actions) -> Float[np.ndarray, "steps 1+2*reals"]:
    return np.hstack([np.ones((len(actions), 1)), np.abs(actions), np.square(actions, dtype=float)])
