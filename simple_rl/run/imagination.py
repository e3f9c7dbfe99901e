"""Joins a policy and a world model, which know nothing of each other. All of it is pure."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from simple_rl.agents.algorithm import Experience
from simple_rl.agents.rollout import Rollout, roll_out
from simple_rl.data.batches import Buffer, History
from simple_rl.models.model import WorldModel
from simple_rl.models.recurrent import RecurrentModel
from simple_rl.models.simulator import Dream, Rules, Simulator
from simple_rl.policies.distributions import Noise, Sampling
from simple_rl.policies.policy import ActorCritic, Policy
from simple_rl.run.settings import Dreams, SimPLe
from simple_rl.spaces.codec import Codecs
from simple_rl.trainer import devices

WHOLE_EPISODES, WHOLE_EPISODES_OF_FRAMES = 20, 2


class Learned(NamedTuple):
    """The arrays that a simulated env is made of."""

    model: WorldModel
    buffer: Buffer


@dataclass(frozen=True)
class World:
    """The settings that a simulated env is made of."""

    frames: int
    rules: Rules | None = None
    given: tuple[int, ...] = ()
    masked: bool = False

    @classmethod
    def of(cls, settings: SimPLe, codecs: Codecs) -> "World":
        assert settings.model is not None
        known = settings.known_reward, settings.done_fn
        rules = Rules(codecs, *known, settings.reward_clip) if any(known) else None
        return cls(
            settings.model.history,
            rules,
            codecs.observation.layout.given,
            settings.model.masks_readings,
        )

    def simulator(self, learned: Learned) -> Simulator:
        return Simulator(*learned, self.frames, self.rules, self.given, self.masked)


@dataclass(frozen=True)
class Dreamer:
    """Makes the short dreams that an iteration learns from."""

    world: World
    dreams: Dreams
    sampling: Sampling
    offline: bool

    @classmethod
    def of(cls, settings: SimPLe, codecs: Codecs) -> "Dreamer":
        world = World.of(settings, codecs)
        return cls(world, settings.dreams, settings.learner.sampling, settings.offline)

    def experience(self, learned: Learned, iteration: Int[Array, ""]) -> Experience:
        rollout = functools.partial(self.rollout, learned, iteration)
        simulator = self._simulator(learned)
        return Experience(simulator.buffer, simulator, rollout)

    def _simulator(self, learned: Learned) -> Simulator:
        model, buffer = learned
        if isinstance(model, RecurrentModel):
            model = model.pupils()
        simulator = self.world.simulator(Learned(model, buffer.fenced()))
        return dataclasses.replace(simulator, fenced=True)

    def rollout(
        self, learned: Learned, iteration: Int[Array, ""], policy: ActorCritic, key: PRNGKeyArray
    ) -> Rollout:
        simulator, dreams = self._simulator(learned), self.dreams
        weight = self._disagreement_weight(learned.buffer, iteration)

        def reset(key: PRNGKeyArray) -> tuple[Dream, History]:
            rows = simulator.starts(key, dreams.count, dreams.from_beginnings)
            return _begun(simulator, rows, policy)

        def step(dream: Dream, action: Array, key: PRNGKeyArray) -> tuple[Dream, Any, Array, Array]:
            dream, (observation, reward, terminated, info) = simulator.step(dream, action, key)
            return dream, observation, reward + weight * info.get("disagreement", 0), terminated

        return roll_out(reset, step, policy, self.sampling, dreams.horizon, key)

    def _disagreement_weight(self, buffer: Buffer, iteration: Int[Array, ""]) -> Array:
        """Where the model is unsure is worth a visit early on, and later worth avoiding.

        But while nothing better or worse has been seen, caution would only keep it that way.
        """
        dreams = self.dreams
        epochs = iteration // max(dreams.iterations, 1)
        curiosity = 0 if self.offline else dreams.curiosity * 0.5**epochs
        return (curiosity - dreams.penalty * buffer.has_signal) * buffer.reward_scale


def whole_episodes(
    world: World,
    sampling: Sampling,
    count: int,
    learned: Learned,
    policy: Policy,
    seed: Int[Array, ""],
    length: Int[Array, ""],
) -> Float[Array, ""]:
    """The mean return that the model expects of the next collection."""
    simulator = world.simulator(learned)

    def step(now: Any) -> Any:
        number, going, total, dream, carry = now
        action_key, step_key = jax.random.split(devices.key_at(seed, number))
        noise = Noise.draw(policy.layout, action_key, count, sampling)
        carry, decision = policy.act(carry, dream.observation, noise)
        dream, prediction = simulator.step(dream, decision.action, step_key)
        total += jnp.where(going, prediction.reward, 0)
        return number + 1, going & ~prediction.terminated, total, dream, carry

    def unfinished(now: Any) -> Any:
        number, going, *_ = now
        return (number <= length) & going.any()

    rows = simulator.starts(devices.key_at(seed), count, from_beginnings=1.0)
    dream, history = _begun(simulator, rows, policy)
    first = 1, jnp.ones(count, bool), jnp.zeros(count), dream, policy.begin(history)
    _, _, totals, *_ = jax.lax.while_loop(unfinished, step, first)
    return jnp.mean(totals)


def _begun(
    simulator: Simulator, rows: Int[Array, " batch"], policy: Policy
) -> tuple[Dream, History]:
    return simulator.at(rows), devices.spread(simulator.buffer.table.history(rows, policy.frames))
