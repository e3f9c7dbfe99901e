"""Keeps a policy's actions within their rates and masks."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from simple_rl.data.batches import History
from simple_rl.spaces.layouts import Layout

Flat = Float[Array, "batch action"]


def masked(
    layout: Layout, logits: Float[Array, "batch classes"], history: History
) -> Float[Array, "batch classes"]:
    return jnp.where(layout.allowed(history.observation), logits, -1e30) if layout.mask else logits


def paced(layout: Layout, action: Flat, history: History) -> Flat:
    """Real entries from -1 to 1 say where to go in the window that the rates leave open.

    Unlike a clip, this leaves every choice a different effect, and so a slope to learn from.
    """
    if not layout.rates:
        return action
    low, high = layout.window(history.actions[:, -1])
    reals = low + (action[:, : layout.reals] + 1) / 2 * (high - low)
    return jnp.concatenate([reals.clip(low, high), action[:, layout.reals :]], axis=-1)


def unpaced(layout: Layout, action: Flat, history: History) -> Flat:
    """The choice that `paced` turns into a recorded action, or else into the nearest to it."""
    if not layout.rates:
        return action
    low, high = layout.window(history.actions[:, -1])
    reals = 2 * (action[:, : layout.reals] - low) / (high - low) - 1
    return jnp.concatenate([reals.clip(-1, 1), action[:, layout.reals :]], axis=-1)
