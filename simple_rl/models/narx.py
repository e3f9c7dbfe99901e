"""An ensemble of nonlinear autoregressive models with exogenous inputs (NARX), for a plant.

Each member is a `Predictor`, which begins as the least-squares ARX model. It is trained on the
likelihood of its innovations. That is the prediction-error method, which stays consistent under
feedback (Forssell and Ljung, 1999). A loss over free runs does not: the later actions betray the
disturbances, and are taken for their cause. Where there is no feedback, the gain is held at 0, and
the same loss is that of free runs. A discrete dimension is an input, and is held as it is.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from annotated_types import Interval
from jaxtyping import Array, Float, PRNGKeyArray

from simple_rl.config.types import Count, Depth, Size, Width
from simple_rl.data.batches import Batch, Buffer, History
from simple_rl.data.statistics import Statistics
from simple_rl.models import identification
from simple_rl.models.band import Band
from simple_rl.models.model import Flat, Forecast, ModelSettings, Prediction, StackedEnsemble
from simple_rl.models.outcomes import Outcome
from simple_rl.nets import predictor
from simple_rl.nets.lags import LaggedFeatures
from simple_rl.nets.layers import Normalizer, SkipMLP
from simple_rl.nets.predictor import Action, Observation, Predictor, PredictorState
from simple_rl.nets.state_space import from_members, to_members
from simple_rl.spaces.layouts import Layout, Layouts
from simple_rl.trainer.tasks import Terms, Weighted

WEIGHTS = {"observation_loss": 1, "reward_loss": 0.3, "termination_loss": 0.1}
OUTCOME_STEPS = 16  # Of a window, from which reward and termination are learned.
FINEST_ERROR = 0.05  # Of its mean size. The reward's features are smooth below this.


@dataclass(frozen=True)
class NARX(ModelSettings):
    masks_readings = skips_setpoints = True
    members: Depth = 5
    held_out_members: Count = 2
    width: Width = 64
    depth: Depth = 2
    history: Annotated[int, Interval(ge=3, le=1025)] = 9
    state: Count = 0
    steps: Size = 1  # Of a training window. With one, no state and no gain can be learned.

    def __post_init__(self) -> None:
        if self.held_out_members >= self.members:
            raise ValueError("held_out_members must be fewer than members")

    def create(self, layouts: Layouts, generator: np.random.Generator) -> "NARXModel":
        features, seen = LaggedFeatures.create(layouts, "NARX"), layouts.observation
        sizes = self.history, self.state * (self.steps > 1), [self.width] * self.depth
        members = [
            Predictor.create(generator, features, *sizes, filters=self.steps > 1)
            for _ in range(self.members)
        ]
        paid_for = seen.features + len(seen.given) + len(features.errors.bias)
        paid_for += 2 * layouts.action.reals
        return NARXModel(
            predictors=_stacked(members),
            outcome=SkipMLP.create(generator, (paid_for, 32, 2), (self.members,)),
            features=features,
            rewards=Normalizer.identity(1),
            band=Band.blank(seen.size),
            settings=self,
        )


class NARXModel(StackedEnsemble):
    """Row `i` of a batch goes to member `i % members`. A NaN in a batch is an unknown value."""

    predictors: Predictor
    outcome: SkipMLP
    features: LaggedFeatures
    rewards: Normalizer
    band: Band
    settings: NARX = eqx.field(static=True)

    STACKED = "predictors", "outcome"

    def loss(self, batch: Batch, keys: PRNGKeyArray) -> Terms:
        layout, near = self.features.layouts.observation, slice(OUTCOME_STEPS)
        seen, innovations = self._by_member(Predictor.run, *batch[:3])
        errors = self.features.changes(innovations[..., layout.dynamic])
        deviation = self._own_deviation(len(errors))[:, None]
        nll = optax.huber_loss(errors / deviation) + jnp.log(deviation)
        known = ~jnp.isnan(batch.observations) & ~layout.is_given & batch.mask[..., None]
        counts = known[..., layout.dynamic] * self.features.causal
        seen = jax.lax.stop_gradient(seen[:, near])
        outcome = self._outcomes(batch.history, batch.actions[:, near], seen)
        losses = outcome.losses(batch.rewards[:, near], batch.terminated[:, near])

        def mean(values: Array, weights: Array) -> Array:
            axes = tuple(range(1, values.ndim))
            return (values * weights).sum(axes) / jnp.maximum(weights.sum(axes), 1)

        terms = {name: mean(x, batch.mask[:, near]) for name, x in losses.items()}
        terms["observation_loss"] = mean(nll, counts)
        loss: Any = sum(WEIGHTS[name] * x for name, x in terms.items())
        terms |= {"loss": loss, "error": mean(jnp.abs(errors), counts)}
        return {name: Weighted(x, batch.mask.mean(-1)) for name, x in terms.items()}

    def begin(self, history: History) -> PredictorState:
        return self._by_member(Predictor.begin, history)  # type: ignore[no-any-return]

    def observe(self, state: PredictorState, observation: Observation) -> PredictorState:
        layout = self.features.layouts.observation
        seen, filtered = observation[:, layout.dynamic], state.readings[:, -1]
        latest = jnp.where(layout.is_given[layout.dynamic], seen, filtered)
        return predictor.with_latest(state, latest)._replace(observation=observation)

    def step(
        self, state: PredictorState, action: Action, key: PRNGKeyArray
    ) -> tuple[PredictorState, Prediction]:
        (noise_key, key), layout = jax.random.split(key), self.features.layouts.observation
        deviation = self._own_deviation(len(action)) * self.features.changes.scale
        noise = deviation * jax.random.normal(noise_key, deviation.shape)
        state, outcome = self._disturbed(
            state, action, layout.with_dynamic(0 * state.observation, noise)
        )
        return state, Prediction(state.observation, *outcome.sample(key), {})

    def residuals(self, history: History, actions: Flat, following: Flat) -> Flat:
        return self._by_member(Predictor.run, history, actions, following)[1]  # type: ignore[no-any-return]

    def step_with(
        self, state: PredictorState, action: Action, residual: Observation
    ) -> tuple[PredictorState, Prediction]:
        state, outcome = self._disturbed(state, action, residual)
        return state, Prediction(state.observation, outcome.mean_reward, outcome.logit > 0, {})

    def forecast(
        self,
        history: History,
        actions: Flat,
        given: Flat,
        layout: Layout,
        key: PRNGKeyArray,
        samples: int,
    ) -> Forecast:
        """With each member's noiseless run as a sample."""
        members, given = self.settings.members, jnp.where(layout.is_given, given, jnp.nan)
        rows = jax.tree.map(lambda x: jnp.repeat(x, members, axis=0), (history, actions, given))
        seen = self._by_member(Predictor.run, *rows)[0]
        outcome = self._outcomes(rows[0], rows[1], seen)
        runs, rewards, lasts = (
            x.reshape(len(actions), members, *x.shape[1:])
            for x in (seen, outcome.mean_reward, jax.nn.sigmoid(-outcome.logit))
        )
        ended = 1 - jnp.cumprod(lasts, axis=-1).mean(1)
        return Forecast(runs.mean(1), self.band.deviation(runs), rewards.mean(1), ended, runs)

    def adapted(self, statistics: Statistics) -> Self:
        rewards = self.rewards if self.features.is_set else Normalizer.of(statistics.rewards)
        return dataclasses.replace(
            self, features=self.features.adapted(statistics), rewards=rewards
        )

    def fitted(self, buffer: Buffer) -> Self:
        """Once the networks have learned on top of it, the ARX model stays."""
        if self.predictors.fit.rich.any():
            return self
        sizes = self.settings.history, self.settings.members
        fit = _stacked(identification.least_squares(self.features, buffer, *sizes))
        return dataclasses.replace(self, predictors=dataclasses.replace(self.predictors, fit=fit))

    def calibrated(self, buffer: Buffer) -> Self:
        layout = self.features.layouts.observation
        return dataclasses.replace(self, band=Band.of(self, buffer, layout, self.settings.history))

    def _disturbed(
        self, before: PredictorState, action: Action, innovation: Observation
    ) -> tuple[PredictorState, Outcome]:
        def step(member: Predictor, features: LaggedFeatures, *inputs: Any) -> PredictorState:
            return member.corrected(features, member.predicted(features, *inputs[:2]), inputs[2])

        state = self._by_member(step, before, action, innovation)
        previous = predictor.actions_until(before, action)[:, -2]
        return state, self._outcome(before.observation, previous, action, state.observation)

    def _outcomes(self, history: History, actions: Flat, following: Flat) -> Outcome:
        first = predictor.first_state(self.features, history)
        before = jnp.concatenate([first.observation[:, None], following[:, :-1]], axis=1)
        previous = predictor.actions_until(first, actions[:, 0])[:, -2:-1]
        previous = jnp.concatenate([previous, actions[:, :-1]], axis=1)
        axes = Outcome(1, 1, None)  # type: ignore[arg-type]
        return jax.vmap(self._outcome, 1, axes)(before, previous, actions, following)

    def _outcome(
        self, before: Observation, previous: Action, action: Action, after: Observation
    ) -> Outcome:
        """What is given counts on both sides of the step, since a price is that of its start."""
        features, layout = self.features, self.features.layouts.observation
        parts = (
            0.3 * features.levels(after),
            0.3 * features.levels(before)[:, np.array(layout.given, int)],
            0.5 * jnp.log(features.error(after) ** 2 + FINEST_ERROR**2),
            features.actions(action),
            jnp.abs(action - previous) * features.actions.inverse,
        )
        inputs = to_members(jnp.concatenate(parts, axis=-1), self.settings.members)
        return Outcome.of(from_members(self.outcome(inputs), len(action)), self.rewards, bias=-7)

    def _by_member(self, method: Callable[..., Any], *batches: Any) -> Any:
        """A method of `Predictor`, on each member's own rows."""
        rows = len(jax.tree.leaves(batches)[0])
        dealt = jax.tree.map(lambda x: to_members(x, self.settings.members), batches)
        found = jax.vmap(lambda member, x: method(member, self.features, *x))(
            self.predictors, dealt
        )
        return jax.tree.map(lambda x: from_members(x, rows), found)

    def _own_deviation(self, rows: int) -> Float[Array, "rows dynamic"]:
        return self.predictors.deviation[np.arange(rows) % self.settings.members]


def _stacked(members: list[Any]) -> Any:
    return jax.tree.map(lambda *x: np.stack(x), *members)
