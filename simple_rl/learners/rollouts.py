"""Steps to learn from: played in a simulated env, or recorded in the real one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from simple_rl.data.batches import History, Table
from simple_rl.learners.returns import Outcomes, Series
from simple_rl.policies.distributions import Sampling
from simple_rl.policies.policy import Policy

# Key to (state, history).
Reset = Callable[[PRNGKeyArray], tuple[Any, History]]
# (state, action, key) to (state, history, reward, terminated). What terminates starts again.
Step = Callable[
    [Any, Float[Array, "batch action"], PRNGKeyArray],
    tuple[Any, History, Float[Array, " batch"], Bool[Array, " batch"]],
]


class Rollout(NamedTuple):
    """Every array begins with [time, batch]. What follows a termination means nothing."""

    histories: History
    actions: Float[Array, "time batch action"]
    log_probabilities: Series
    values: Series
    outcomes: Outcomes
    next_histories: History
    next_values: Series


def roll_out(
    reset: Reset, step: Step, policy: Policy, sampling: Sampling, horizon: int, key: PRNGKeyArray
) -> Rollout:
    def advance(carry: tuple[Any, History], key: PRNGKeyArray) -> tuple[Any, Any]:
        state, history = carry
        action_key, step_key = jax.random.split(key)
        actions, features = policy(history)
        action = actions.sample(action_key, sampling)
        state, following, reward, terminated = step(state, actions.clip(action), step_key)
        choice = history, action, actions.log_probability(action), policy.value_head(features)
        outcomes = Outcomes(reward, terminated, jnp.zeros_like(terminated))
        return (state, following), (*choice, outcomes, following)

    reset_key, key = jax.random.split(key)
    (_, last), steps = jax.lax.scan(advance, reset(reset_key), jax.random.split(key, horizon))
    next_values = jnp.concatenate([steps[3][1:], policy.value(last)[None]])
    return Rollout._make([*steps, next_values])


def recorded(
    table: Table, rows: Int[Array, " time"], policy: Policy, frames: int, key: PRNGKeyArray
) -> Rollout:
    """Consecutive real steps that this very policy took, as a batch of one."""
    histories, following = table.history(rows, frames), table.history(rows + 1, frames)
    actions, features = policy(histories)
    action = actions.unclip(table.actions[rows], key)
    outcomes = Outcomes(table.rewards[rows], table.terminated[rows], table.remaining[rows] == 1)
    choice = histories, action, actions.log_probability(action), policy.value_head(features)
    rollout = Rollout(*choice, outcomes, following, policy.value(following))
    batched: Rollout = jax.tree.map(lambda x: x[:, None], rollout)
    return batched
