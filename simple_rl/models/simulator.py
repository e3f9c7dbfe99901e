"""The simulator: a batched, pure env over any world model, which starts from real states."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from simple_rl.data.batches import Buffer, History, Observations
from simple_rl.models.model import Forecast, Prediction, WorldModel, members_of
from simple_rl.models.rules import Rules
from simple_rl.spaces.layouts import Layout, vector_of, with_given
from simple_rl.trainer import devices

REWARD_STREAM = 2**20  # Apart from the keys that a model splits off the same one.


class Dream(NamedTuple):
    """The simulator's state."""

    model: Any
    observation: Observations
    row: Int[Array, " batch"]  # It runs along the real episode, for the given dimensions.


class Simulator(eqx.Module):
    """It writes in what is given, and applies what the user knows of rewards and terminations."""

    model: WorldModel
    buffer: Buffer
    frames: int = eqx.field(static=True, default=1)  # How long a history the model begins from.
    masked: bool = eqx.field(static=True, default=False)  # As `ModelSettings.masks_readings`.
    layout: Layout = eqx.field(static=True, default=Layout())  # Of the observations.
    rules: Rules | None = eqx.field(static=True, default=None)
    # (observation, action, next observation, key) to rewards, in place of the model's own.
    reward_model: Callable[..., Float[Array, " batch"]] | None = None
    reward_range: tuple[float, float] | None = eqx.field(static=True, default=None)
    penalized: bool = eqx.field(static=True, default=False)

    def for_training(self) -> Self:
        """With rewards that bear the cost of passing `Limits.observations`."""
        model, buffer = self.model.training_members(), self.buffer.penalized()
        return dataclasses.replace(self, model=model, buffer=buffer, penalized=True)

    def for_evaluation(self) -> Self:
        """As `for_training`, but with the held-out members, if the model has any."""
        model = self.model.held_out_members() or self.model
        return dataclasses.replace(self.for_training(), model=model)

    @property
    def members(self) -> int:
        return members_of(getattr(self.model, "settings", None))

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
        """From the real past of these rows, or from one that a dream has reached beside them.

        Either way, the model gets it masked as in its training.
        """
        table = self.buffer.table
        observation = history.observation if history else table.observed(rows)
        real = table.history(rows, self.frames, self.masked)
        past = history.latest(self.frames) if history else real
        if self.masked:
            past = jax.tree.map(lambda x, known: jnp.where(jnp.isnan(known), known, x), past, real)
        return Dream(self.model.begin(devices.spread(past)), devices.spread(observation), rows)

    def step(
        self, dream: Dream, action: Float[Array, "batch action"], key: PRNGKeyArray
    ) -> tuple[Dream, Prediction]:
        """Differentiable in the action and the dream, as far as the model is."""
        return self.after(dream, action, *self.model.step(dream.model, action, key), key)

    def after(
        self,
        dream: Dream,
        action: Float[Array, "batch action"],
        state: Any,
        prediction: Prediction,
        key: PRNGKeyArray,
    ) -> tuple[Dream, Prediction]:
        """Completes a step that the model has taken."""
        row = self.buffer.table.shifted(dream.row, 1)
        if given := self.layout.given:
            real = vector_of(self.buffer.table.observations)[row]
            seen = with_given(prediction.observation, given, real)
            state = self.model.observe(state, seen)
            prediction = prediction._replace(observation=seen)
        if self.reward_model:
            step = dream.observation, action, prediction.observation
            prediction = prediction._replace(
                reward=self.reward_model(*step, jax.random.fold_in(key, REWARD_STREAM))
            )
        if self.rules:
            prediction = self.rules.apply(dream.observation, action, prediction)
        if self.reward_range:
            prediction = prediction._replace(reward=prediction.reward.clip(*self.reward_range))
        if self.penalized and (penalty := self.buffer.penalty):
            reward = prediction.reward - penalty.cost(prediction.observation)
            prediction = prediction._replace(reward=reward)
        return Dream(state, prediction.observation, row), prediction

    def forecast(
        self,
        history: History,
        actions: Float[Array, "batch steps action"],
        given: Float[Array, "batch steps size"],
        key: PRNGKeyArray,
        samples: int,
    ) -> Forecast:
        """The model's, with the known rules applied to its mean."""
        found = self.model.forecast(history, actions, given, self.layout, key, samples)
        if not self.rules:
            return found
        before = jax.tree.map(
            lambda past, mean: jnp.concatenate([past[:, -1:], mean[:, :-1]], axis=1),
            *(history.observations, found.mean),
        )
        learned = Prediction(found.mean, found.reward, found.ended, {})
        _, reward, ended, _ = jax.vmap(self.rules.apply)(before, actions, learned)
        return found._replace(reward=reward, ended=jax.lax.cummax(ended.astype(jnp.float32), 1))
