"""Joins a policy and a world model, which know nothing of each other. All of it is pure."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from simple_rl.data.batches import Buffer, History
from simple_rl.envs.codec import Codecs
from simple_rl.learners.rollouts import Rollout, roll_out
from simple_rl.pipeline.settings import SimPLe
from simple_rl.policies.policy import Policy
from simple_rl.training import devices
from simple_rl.world.model import WorldModel
from simple_rl.world.simulator import Dream, Rules, Simulator, restart

WHOLE_EPISODES, WHOLE_EPISODES_OF_FRAMES = 20, 2

Learned = tuple[WorldModel, Buffer]  # The arrays that a simulated env is made of.


def simulator(settings: SimPLe, codecs: Codecs, learned: Learned) -> Simulator:
    assert settings.model is not None
    rules = Rules(codecs, settings.reward_fn, settings.done_fn)
    return Simulator(*learned, rules, settings.model.history, settings.policy.frames)


def dream(
    settings: SimPLe,
    codecs: Codecs,
    learned: Learned,
    policy: Policy,
    key: PRNGKeyArray,
    iteration: Int[Array, ""],
) -> Rollout:
    """The short dreams that one iteration learns from."""
    world, dreams = simulator(settings, codecs, learned), settings.dreams
    worth = _disagreement_weight(settings, world.buffer, iteration)

    def reset(key: PRNGKeyArray) -> tuple[Dream, History]:
        state = world.reset(key, dreams.count, dreams.from_beginnings)
        return state, state.history

    def step(state: Dream, action: Array, key: PRNGKeyArray) -> tuple[Dream, History, Array, Array]:
        step_key, reset_key = jax.random.split(key)
        state, (_, reward, terminated, info) = world.step(state, action, step_key)
        reward += worth * info.get("disagreement", 0)
        state = restart(terminated, reset(reset_key)[0], state)
        return state, state.history, reward, terminated

    return roll_out(reset, step, policy, settings.learner.sampling, dreams.horizon, key)


def _disagreement_weight(settings: SimPLe, buffer: Buffer, iteration: Int[Array, ""]) -> Array:
    """Where the model is unsure is worth a visit early on, and later worth avoiding.

    But while nothing better or worse has been seen, caution would only keep it that way.
    """
    dreams = settings.dreams
    epochs = iteration // max(dreams.iterations, 1)
    curiosity = 0 if settings.offline else dreams.curiosity * 0.5**epochs
    return (curiosity - dreams.penalty * buffer.has_signal) * buffer.reward_scale


def whole_episodes(
    settings: SimPLe,
    codecs: Codecs,
    learned: Learned,
    policy: Policy,
    seed: Int[Array, ""],
    length: Int[Array, ""],
) -> Float[Array, ""]:
    """The mean return that the model expects of the next collection."""
    world = simulator(settings, codecs, learned)

    def step(carry: Any) -> Any:
        number, state, going, total = carry
        action_key, step_key = jax.random.split(devices.key_at(seed, number))
        actions, _ = policy(state.history)
        action = actions.clip(actions.sample(action_key, settings.collection_sampling))
        state, prediction = world.step(state, action, step_key)
        total += jnp.where(going, prediction.reward, 0)
        return number + 1, state, going & ~prediction.terminated, total

    count = WHOLE_EPISODES_OF_FRAMES if settings.images else WHOLE_EPISODES
    state = world.reset(devices.key_at(seed), count, from_beginnings=1.0)
    first = 1, state, jnp.ones(count, bool), jnp.zeros(count)
    totals = jax.lax.while_loop(lambda x: (x[0] <= length) & x[2].any(), step, first)[-1]
    return jnp.mean(totals)
