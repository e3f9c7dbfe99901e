"""Imagination: a policy's dreams in the simulator, for on-policy learners and for the metrics."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from simple_rl.agents.algorithm import Experience
from simple_rl.agents.on_policy import Rollout
from simple_rl.agents.rollout import ClosedLoop, Transitions, alive, rollout
from simple_rl.data.batches import Buffer
from simple_rl.models.simulator import Simulator
from simple_rl.policies.actor_critic import ActorCritic
from simple_rl.policies.distributions import Noise, Sampling
from simple_rl.policies.policy import Policy
from simple_rl.run.settings import Dreams
from simple_rl.trainer import devices

CHUNK = 25  # Steps of whole episodes, between two checks of whether all have ended.


@dataclass(frozen=True)
class Imagination:
    """Makes the short dreams that an iteration learns from."""

    dreams: Dreams
    sampling: Sampling
    offline: bool

    def experience(self, simulator: Simulator, iteration: Int[Array, ""]) -> Experience:
        simulator = simulator.for_training()
        dream = functools.partial(self._dream, simulator, iteration)
        return Experience(simulator.buffer, simulator, dream)

    def _dream(
        self,
        simulator: Simulator,
        iteration: Int[Array, ""],
        policy: ActorCritic,
        key: PRNGKeyArray,
    ) -> Rollout:
        """What terminates starts again."""
        dreams, (start_key, noise_key, key) = self.dreams, jax.random.split(key, 3)

        def start(key: PRNGKeyArray) -> ClosedLoop:
            rows = simulator.starts(
                jax.random.fold_in(key, 1), dreams.count, dreams.from_beginnings
            )
            return ClosedLoop.at(simulator, policy, rows)

        noise = Noise.draw(policy.layout, noise_key, (dreams.horizon, dreams.count), self.sampling)
        keys = jax.random.split(key, dreams.horizon)
        _, (decisions, steps) = rollout(
            policy, simulator.step, start(start_key), noise, keys, start
        )
        bonus = self._bonus_weight(simulator.buffer, iteration) * steps.info.get("disagreement", 0)
        return Rollout.of(
            policy, Transitions(decisions, steps._replace(reward=steps.reward + bonus))
        )

    def _bonus_weight(self, buffer: Buffer, iteration: Int[Array, ""]) -> Array:
        """Disagreement is first an intrinsic reward (Pathak et al., 2019), and later a penalty, as
        in MOPO (Yu et al., 2020). While no reward has differed, the penalty would only keep it so.
        """
        dreams = self.dreams
        epochs = iteration // max(dreams.iterations, 1)
        curiosity = 0 if self.offline else dreams.curiosity * 0.5**epochs
        return (curiosity - dreams.penalty * buffer.has_signal) * buffer.reward_scale


def dreamed_return(
    sampling: Sampling,
    count: int,
    simulator: Simulator,
    policy: Policy,
    seed: Int[Array, ""],
    length: Int[Array, ""],
) -> Float[Array, ""]:
    """The mean over whole episodes: what the model expects of the next collection."""

    def chunk(now: Any) -> Any:
        first, going, total, loop = now
        noise_key, key = jax.random.split(devices.key_at(seed, first + 1))
        noise = Noise.draw(policy.layout, noise_key, (CHUNK, count), sampling)
        loop, (_, steps) = rollout(
            policy, simulator.step, loop, noise, jax.random.split(key, CHUNK)
        )
        counts = going & alive(steps.terminated) & (first + jnp.arange(CHUNK) < length)[:, None]
        total += jnp.where(counts, steps.reward, 0).sum(0)
        return first + CHUNK, going & ~steps.terminated.any(0), total, loop

    rows = simulator.starts(devices.key_at(seed), count, from_beginnings=1.0)
    start = 0, jnp.ones(count, bool), jnp.zeros(count), ClosedLoop.at(simulator, policy, rows)
    return jnp.mean(jax.lax.while_loop(lambda x: (x[0] < length) & x[1].any(), chunk, start)[2])
