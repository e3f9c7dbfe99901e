"""Steps for an on-policy learner: played in a simulated env, or recorded in the real one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from simple_rl.agents.returns import Outcomes, Series
from simple_rl.data.batches import History, Observations, Table
from simple_rl.policies.bounding import unpaced
from simple_rl.policies.distributions import Noise, Sampling
from simple_rl.policies.policy import ActorCritic
from simple_rl.trainer.tasks import batch_size

# Key to (state, the history that led there).
Reset = Callable[[PRNGKeyArray], tuple[Any, History]]
# (state, action, key) to (state, observation, reward, terminated).
Step = Callable[
    [Any, Float[Array, "batch action"], PRNGKeyArray],
    tuple[Any, Observations, Float[Array, " batch"], Bool[Array, " batch"]],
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


class Playing(NamedTuple):
    state: Any
    carry: Any  # The policy's.
    observation: Observations


def roll_out(
    reset: Reset,
    step: Step,
    policy: ActorCritic,
    sampling: Sampling,
    horizon: int,
    key: PRNGKeyArray,
) -> Rollout:
    """What terminates starts again."""

    def begin(key: PRNGKeyArray) -> Playing:
        state, history = reset(key)
        return Playing(state, policy.begin(history), history.observation)

    def advance(now: Playing, key: PRNGKeyArray) -> tuple[Playing, Any]:
        action_key, key = jax.random.split(key)
        step_key, reset_key = jax.random.split(key)
        noise = Noise.draw(policy.layout, action_key, batch_size(now.observation), sampling)
        carry, decision = policy.act(now.carry, now.observation, noise)
        state, observation, reward, terminated = step(now.state, decision.action, step_key)
        then = where(terminated, begin(reset_key), Playing(state, carry, observation))
        outcomes = Outcomes(reward, terminated, jnp.zeros_like(terminated))
        return then, (decision.details, outcomes, then.carry.seeing(then.observation))

    reset_key, key = jax.random.split(key)
    last, steps = jax.lax.scan(advance, begin(reset_key), jax.random.split(key, horizon))
    sampled, outcomes, following = steps
    last_value = policy.value(last.carry.seeing(last.observation))
    next_values = jnp.concatenate([sampled.value[1:], last_value[None]])
    return Rollout._make([*sampled, outcomes, following, next_values])


def recorded(
    table: Table, rows: Int[Array, " time"], policy: ActorCritic, key: PRNGKeyArray
) -> Rollout:
    """Consecutive real steps that this very policy took, as a batch of one."""
    histories, following = (table.history(each, policy.frames) for each in (rows, rows + 1))
    actions, features = policy(histories)
    action = actions.unclip(unpaced(policy.layout, table.actions[rows], histories), key)
    outcomes = Outcomes(table.rewards[rows], table.terminated[rows], table.remaining[rows] == 1)
    choice = histories, action, actions.log_probability(action), policy.value_head(features)
    rollout = Rollout(*choice, outcomes, following, policy.value(following))
    batched: Rollout = jax.tree.map(lambda x: x[:, None], rollout)
    return batched


def where(chosen: Bool[Array, " batch"], these: Any, others: Any) -> Any:
    """Row by row, between two trees of batches."""

    def choose(new: Array, old: Array) -> Array:
        return jnp.where(chosen.reshape(-1, *[1] * (old.ndim - 1)), new, old)

    return jax.tree.map(choose, these, others)
