"""An ensemble of nonlinear autoregressive models with exogenous inputs (NARX), for a plant.

    y[t+1] = y[t] + f(y[t], ..., y[t-8], u[t], ..., u[t-8]) + residual[t]

`f` begins as the least-squares ARX model, and is trained on the Huber loss of one step. That is the
prediction-error method, which stays consistent under feedback (Forssell and Ljung, 1999). A loss
over free runs does not: the later actions betray the disturbances, and are taken for their cause.
A discrete dimension is an input, and is held as it is.
"""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from annotated_types import Interval
from jaxtyping import Array, Float, Int, PRNGKeyArray

from simple_rl.config.types import Count, Depth, Width
from simple_rl.data.batches import Batch, Buffer, History
from simple_rl.data.statistics import Statistics
from simple_rl.models.model import ModelSettings, Prediction, StackedEnsemble
from simple_rl.models.outcomes import Outcome
from simple_rl.nets.lags import LaggedFeatures, lags
from simple_rl.nets.layers import Linear, Normalizer, SkipMLP, parameter
from simple_rl.nets.state_space import from_members, to_members
from simple_rl.spaces.layouts import Layouts
from simple_rl.trainer.compiling import compiled
from simple_rl.trainer.tasks import Terms

HUBER = 0.3  # In typical changes.
WEIGHTS = {"observation_loss": 1, "reward_loss": 0.3, "termination_loss": 0.1, "noise_loss": 0.01}
RIDGE, FITTED_ROWS, LARGEST_CHANGE = 1e-3, 2048, 8
FINEST_ERROR = 0.05  # Of its mean size. The reward's features are smooth below this.
REACH = 50  # In standard deviations. A dream that diverges goes no further.

Observation = Float[Array, "batch size"]
Action = Float[Array, "batch action"]


@dataclass(frozen=True)
class NARX(ModelSettings):
    members: Depth = 5
    held_out_members: Count = 2
    width: Width = 64
    history: Annotated[int, Interval(ge=2, le=1025)] = 9

    def __post_init__(self) -> None:
        if self.held_out_members >= self.members:
            raise ValueError("held_out_members must be fewer than members")

    def create(self, layouts: Layouts, generator: np.random.Generator) -> "NARXModel":
        features, stack = LaggedFeatures.create(layouts, "NARX"), (self.members,)
        seen, actions = layouts.observation, layouts.action.reals
        inputs = seen.features + actions + len(lags(self.history)) * (seen.reals + actions)
        paid_for = seen.features + len(features.errors.bias) + 2 * actions
        return NARXModel(
            dynamics=SkipMLP.create(generator, (inputs, self.width, seen.reals), stack),
            outcome=SkipMLP.create(generator, (paid_for, -(-self.width // 2), 2), stack),
            noise=parameter(np.full((*stack, seen.reals), 0.3)),
            features=features,
            rewards=Normalizer.identity(1),
            settings=self,
        )


class NARXModel(StackedEnsemble):
    dynamics: SkipMLP
    outcome: SkipMLP
    noise: Float[Array, "members reals"]  # The residuals' deviation, in typical changes.
    features: LaggedFeatures
    rewards: Normalizer
    settings: NARX = eqx.field(static=True)

    STACKED = "dynamics", "outcome", "noise"

    def loss(self, batch: Batch, keys: PRNGKeyArray) -> Terms:
        layout, action = self.features.layouts.observation, batch.actions[:, 0]
        following = batch.observations[:, 0]
        residual = self.residual(batch.history, action, following) * ~layout.is_given
        error = self.features.changes(residual[:, : layout.reals])
        size = 1.25 * jnp.abs(jax.lax.stop_gradient(error)).clip(max=LARGEST_CHANGE)
        outcome = self._outcome(batch.history, action, following)
        terms = outcome.losses(batch.rewards[:, 0], batch.terminated[:, 0])
        terms["observation_loss"] = optax.huber_loss(error, delta=HUBER).mean(-1)
        terms["noise_loss"] = ((self._own_noise(len(size)) - size) ** 2).mean(-1)
        return {"loss": sum(WEIGHTS[name] * x for name, x in terms.items()), **terms}  # type: ignore[dict-item]

    def step(self, state: History, action: Action, key: PRNGKeyArray) -> tuple[History, Prediction]:
        noise_key, key = jax.random.split(key)
        deviation = self._own_noise(len(action)) * self.features.changes.scale
        residual = self._padded(deviation * jax.random.normal(noise_key, deviation.shape))
        state, observation, outcome = self._disturbed(state, action, residual)
        return state, Prediction(observation, *outcome.sample(key), {})

    def residual(self, history: History, action: Action, following: Observation) -> Observation:
        return following - self._expected(history, action)

    def step_with(
        self, state: History, action: Action, residual: Observation
    ) -> tuple[History, Prediction]:
        state, observation, outcome = self._disturbed(state, action, residual)
        return state, Prediction(observation, outcome.mean_reward, outcome.logit > 0, {})

    def adapted(self, statistics: Statistics) -> Self:
        rewards = self.rewards if self.features.is_set else Normalizer.of(statistics.rewards)
        return dataclasses.replace(
            self, features=self.features.adapted(statistics), rewards=rewards
        )

    def fitted(self, buffer: Buffer) -> Self:
        """Ridge regression gives the linear part its first weights."""
        linear, rows = self.dynamics.linear, buffer.training.all()
        if linear.weight.any():
            return self
        rows = rows[np.linspace(0, len(rows) - 1, FITTED_ROWS).astype(int)]
        found = compiled("narx_regression", _regression)(self, buffer, rows)
        inputs, changes = (np.asarray(x, np.float64) for x in found)
        gram = inputs.T @ inputs + RIDGE * len(rows) * np.eye(inputs.shape[1])
        solution = np.linalg.solve(gram, inputs.T @ changes)
        first = Linear(
            parameter(linear.weight + solution[:-1]), parameter(linear.bias + solution[-1])
        )
        model: Self = eqx.tree_at(lambda x: x.dynamics.linear, self, first)
        return model

    def inputs(self, history: History, action: Action) -> Float[Array, "batch inputs"]:
        features, frames = self.features, self.settings.history
        actions = jnp.concatenate([history.actions, action[:, None]], axis=1)
        parts = (
            features.levels(history.observation, causal=True),
            features.trends(history.observations),
            features.actions(action),
            features.moves(actions, frames),
        )
        return jnp.concatenate(parts, axis=-1)

    def _expected(self, history: History, action: Action) -> Observation:
        change = self._by_member(self.dynamics, self.inputs(history, action))
        return history.observation + self._padded(self.features.changes.restore(change))  # type: ignore[no-any-return]

    def _disturbed(
        self, history: History, action: Action, residual: Observation
    ) -> tuple[History, Observation, Outcome]:
        seen, scale = self._expected(history, action) + residual, self.features.observations
        reach = jnp.where(scale.scale * self.features.causal > 0, REACH * scale.scale, jnp.inf)
        reals = seen[:, : len(reach)].clip(scale.mean - reach, scale.mean + reach)
        seen = jnp.concatenate([reals, seen[:, len(reach) :]], axis=-1)
        return history.then(action, seen), seen, self._outcome(history, action, seen)

    def _outcome(self, history: History, action: Action, following: Observation) -> Outcome:
        features, previous = self.features, history.actions[:, -1]
        parts = (
            0.3 * features.levels(following),
            0.5 * jnp.log(features.error(following) ** 2 + FINEST_ERROR**2),
            features.actions(action),
            jnp.abs(action - previous) * features.actions.inverse * features.known(previous),
        )
        outputs = self._by_member(self.outcome, jnp.concatenate(parts, axis=-1))
        return Outcome.of(outputs, self.rewards, bias=-7)

    def _by_member(self, network: SkipMLP, inputs: Float[Array, "batch inputs"]) -> Array:
        return from_members(network(to_members(inputs, self.settings.members)), len(inputs))

    def _own_noise(self, rows: int) -> Float[Array, "rows reals"]:
        return jnp.asarray(self.noise)[np.arange(rows) % self.settings.members]

    def _padded(self, reals: Float[Array, "batch reals"]) -> Observation:
        return jnp.pad(reals, [(0, 0), (0, len(self.features.layouts.observation.classes))])


def _regression(model: NARXModel, buffer: Buffer, rows: Int[Array, " rows"]) -> tuple[Array, Array]:
    batch, scale = buffer.table.batch(rows, model.settings.history), model.features.changes
    inputs = model.inputs(batch.history, batch.actions[:, 0])
    changes = scale((batch.observations[:, 0] - batch.history.observation)[:, : len(scale.mean)])
    ones = jnp.ones((len(rows), 1))
    return jnp.concatenate([inputs, ones], axis=-1), changes.clip(-LARGEST_CHANGE, LARGEST_CHANGE)
