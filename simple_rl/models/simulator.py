"""The simulated env: batched and pure, over any world model."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from simple_rl.core.errors import UsageError
from simple_rl.data.batches import Buffer, History, Observations
from simple_rl.models.model import Prediction, WorldModel
from simple_rl.spaces.codec import Codecs
from simple_rl.spaces.layouts import with_entries
from simple_rl.trainer import devices

Rule = Callable[[Any, Any, Any], Any]  # Of one (observation, action, next observation).


class Dream(NamedTuple):
    model: Any
    observation: Observations
    row: Int[Array, " batch"] | None = None  # Where the given entries are read, if there are any.


@dataclass(frozen=True)
class Rules:
    """What the user knows of the env, which then replaces what the model has learned."""

    codecs: Codecs
    reward_fn: Rule | None = None
    done_fn: Rule | None = None
    reward_clip: float | None = None  # As the model learned its own rewards.

    def apply(
        self,
        observation: Observations,
        action: Float[Array, "batch action"],
        prediction: Prediction,
    ) -> Prediction:
        step = observation, action, prediction.observation
        if self.reward_fn:
            reward, limit = self._each(self.reward_fn, *step, jnp.float32), self.reward_clip
            prediction = prediction._replace(reward=reward.clip(-limit, limit) if limit else reward)
        if self.done_fn:
            prediction = prediction._replace(terminated=self._each(self.done_fn, *step, bool))
        return prediction

    def check(self) -> None:
        layouts = self.codecs.layouts
        observation, action = (
            each.make(lambda shape, kind: jax.ShapeDtypeStruct((1, *shape), kind))
            for each in layouts
        )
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
    frames: int  # How long a history the model begins from.
    rules: Rules | None = None
    given: tuple[int, ...] = ()  # These entries go on as they really did, and then stand still.
    masked: bool = False  # As `ModelSettings.masks_readings`.
    fenced: bool = False  # Whether rewards bear the cost of passing `Limits.observations`.

    def starts(
        self, key: PRNGKeyArray, count: int, from_beginnings: float = 0.0
    ) -> Int[Array, " count"]:
        """The rows of real states, a share of them at the start of an episode."""
        state_key, beginning_key, choice_key = jax.random.split(key, 3)
        rows = self.buffer.training.draw(state_key, count)
        if from_beginnings:
            chosen = jax.random.uniform(choice_key, (count,)) < from_beginnings
            rows = jnp.where(chosen, self.buffer.beginnings.draw(beginning_key, count), rows)
        return rows

    def at(self, rows: Int[Array, " batch"], history: History | None = None) -> Dream:
        """From the real past of these rows, or from one that a dream of them has reached."""
        observation = (
            history.observation if history else devices.spread(self.buffer.table.observed(rows))
        )
        history = devices.spread(
            history or self.buffer.table.history(rows, self.frames, self.masked)
        )
        state = self.model.begin(history.latest(self.frames))
        return Dream(state, observation, rows if self.given else None)

    def step(
        self, dream: Dream, action: Float[Array, "batch action"], key: PRNGKeyArray
    ) -> tuple[Dream, Prediction]:
        """Differentiable in the action and the dream, as far as the model is."""
        if (row := dream.row) is None:
            state, prediction = self.model.step(dream.model, action, key)
        else:
            row += self.buffer.table.remaining[row] > 0
            real = self.buffer.table.observed(row)
            state, prediction = self.model.step_given(
                dream.model, action, key, lambda x: with_entries(x, self.given, real)
            )
        if self.rules:
            prediction = self.rules.apply(dream.observation, action, prediction)
        if self.fenced and (fence := self.buffer.fence):
            reward = prediction.reward - fence.cost(prediction.observation)
            prediction = prediction._replace(reward=reward)
        return Dream(state, prediction.observation, row), prediction
