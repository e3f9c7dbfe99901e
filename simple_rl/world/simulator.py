"""The simulated env: batched and pure, over any world model."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from simple_rl.data.batches import Buffer, History
from simple_rl.envs.codec import Codecs
from simple_rl.process.errors import UsageError
from simple_rl.training import devices
from simple_rl.world.model import Prediction, WorldModel

Rule = Callable[[Any, Any, Any], Any]  # Of one (observation, action, next observation).


class Dream(NamedTuple):
    model: Any
    history: History  # What the policy sees.


@dataclass(frozen=True)
class Rules:
    """What the user knows of the env, which then replaces what the model has learned."""

    codecs: Codecs
    reward_fn: Rule | None = None
    done_fn: Rule | None = None

    def apply(
        self,
        observation: Float[Array, "batch size"],
        action: Float[Array, "batch action"],
        prediction: Prediction,
    ) -> Prediction:
        step = observation, action, prediction.observation
        if self.reward_fn:
            prediction = prediction._replace(reward=self._each(self.reward_fn, *step, jnp.float32))
        if self.done_fn:
            prediction = prediction._replace(terminated=self._each(self.done_fn, *step, bool))
        return prediction

    def check(self) -> None:
        layouts = self.codecs.layouts
        observation, action = (jax.ShapeDtypeStruct((1, *x.shape), x.dtype) for x in layouts)
        for name, rule in {"reward_fn": self.reward_fn, "done_fn": self.done_fn}.items():
            try:
                if rule:
                    each = functools.partial(self._each, rule, dtype=jnp.float32)
                    jax.eval_shape(each, observation, action, observation)
            except Exception as error:
                raise UsageError(
                    f"SimPLe.{name} must map (observation, action, next_observation) to one value "
                    f"with jax.numpy; it raised {type(error).__name__}: {error}".splitlines()[0]
                ) from error

    def _each(self, rule: Rule, before: Array, action: Array, after: Array, dtype: Any) -> Array:
        observation = self.codecs.observation.trace

        def one(before: Array, action: Array, after: Array) -> Array:
            value = rule(observation(before), self.codecs.action.trace(action), observation(after))
            return jnp.asarray(value).reshape(()).astype(dtype)

        return jax.vmap(one)(before, action, after)


@dataclass(frozen=True)
class Simulator:
    """Built inside a compiled function, around the weights and data that it was given."""

    model: WorldModel
    buffer: Buffer
    rules: Rules
    model_frames: int
    policy_frames: int

    def reset(self, key: PRNGKeyArray, count: int, from_beginnings: float = 0.0) -> Dream:
        """Dreams that start from real states, a share of them from the start of an episode."""
        state_key, beginning_key, choice_key = jax.random.split(key, 3)
        rows = self.buffer.training.draw(state_key, count)
        if from_beginnings:
            chosen = jax.random.uniform(choice_key, (count,)) < from_beginnings
            rows = jnp.where(chosen, self.buffer.beginnings.draw(beginning_key, count), rows)
        return self.at(rows)

    def at(self, rows: Int[Array, " batch"]) -> Dream:
        frames = max(self.model_frames, self.policy_frames)
        history = devices.spread(self.buffer.table.history(rows, frames))
        state = self.model.begin(history.latest(self.model_frames))
        return Dream(state, history.latest(self.policy_frames))

    def step(
        self, dream: Dream, action: Float[Array, "batch action"], key: PRNGKeyArray
    ) -> tuple[Dream, Prediction]:
        state, prediction = self.model.step(dream.model, action, key)
        prediction = self.rules.apply(dream.history.observations[:, -1], action, prediction)
        return Dream(state, dream.history.then(action, prediction.observation)), prediction


def restart(ended: Bool[Array, " batch"], fresh: Dream, dream: Dream) -> Dream:
    def choose(new: Array, old: Array) -> Array:
        return jnp.where(ended.reshape(-1, *[1] * (old.ndim - 1)), new, old)

    chosen: Dream = jax.tree.map(choose, fresh, dream)
    return chosen
