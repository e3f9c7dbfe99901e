"""How much the rewards so far have shown of what pays. A learner explores until they have."""

import numpy as np
from jaxtyping import Float

RARE_WORTH = 10  # A rare reward tells as much as so many steps of a dense one.
FIRST_STEPS = 250  # Enough to spare most tasks a fit to all their steps.

Rewards = Float[np.ndarray, " steps"]
Actions = Float[np.ndarray, "steps reals"]


def evidence(rewards: Rewards, actions: Actions, has_endings: bool) -> float:
    """Where most steps pay alike, only the others count, unless an ending makes each one matter.

    A reward that merely goes on counts once, or one lucky start would end all exploring.
    """
    if not has_endings and all(_only_effort(rewards[:n], actions[:n]) for n in (FIRST_STEPS, None)):
        return 0.0
    usual = np.median(rewards) if len(rewards) else 0
    news = (rewards != usual) & (np.diff(rewards, prepend=usual) != 0)
    telling = len(rewards) if has_endings and usual else np.count_nonzero(news)
    return float(min(RARE_WORTH * telling, len(rewards)))


def _only_effort(rewards: Rewards, actions: Actions) -> bool:
    """A cost on the actions' size differs at each step, and yet tells nothing of any goal."""
    sizes = np.hstack(
        [np.ones((len(actions), 1)), np.abs(actions), np.square(actions, dtype=float)]
    )
    if not actions.size or len(rewards) <= sizes.shape[1] or not np.ptp(rewards):
        return False
    weights, tolerance = np.linalg.lstsq(sizes, rewards)[0], 1e-4 * np.ptp(rewards)
    exact = np.abs(rewards - sizes @ weights).max() < tolerance
    return bool(exact and rewards.max() < weights[0] + tolerance)
