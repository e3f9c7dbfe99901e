"""A probabilistic ensemble of MLPs for vector observations, as in PETS (Chua et al., 2018).

Each member predicts a Gaussian over the normalised change, by the beta-NLL loss (Seitzer et al.,
2022) at beta = 0.5: `stop_gradient(sigma) * ((y - mu)^2 / (2 sigma^2) + log sigma)`.
"""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from simple_rl.config.types import Count, Depth, Weight, Width
from simple_rl.data.batches import Batch, History
from simple_rl.data.statistics import Statistics, Summary
from simple_rl.models.model import ModelSettings, Prediction, StackedEnsemble
from simple_rl.models.outcomes import Outcome
from simple_rl.nets import layers
from simple_rl.nets.layers import MLP, Linear, Normalizer, parameter
from simple_rl.nets.state_space import from_members, to_members
from simple_rl.spaces.layouts import Layout, Layouts
from simple_rl.trainer.tasks import Frozen, Terms

LOWEST_LOG_DEVIATION, HIGHEST_LOG_DEVIATION = -5.0, 1.0
TERMINATION_WEIGHT = 0.3
MARGIN = 0.3


@dataclass(frozen=True)
class Ensemble(ModelSettings):
    members: Depth = 5
    width: Width = 64
    depth: Depth = 3
    history: Depth = 1
    noise: Weight = 1.0  # The share of the predicted noise that dreams sample.
    margin: Weight = MARGIN  # Dreams stay in the data's range, widened by this share on each side.
    held_out_members: Count = 0  # They never train a policy, and so can evaluate it.

    def __post_init__(self) -> None:
        if self.held_out_members >= self.members:
            raise ValueError("held_out_members must be fewer than members")

    def create(self, layouts: Layouts, generator: np.random.Generator) -> "EnsembleModel":
        observation, stack = layouts.observation, (self.members,)
        inputs = layers.history_width(layouts, self.history) + layouts.action.features
        hidden = [self.width] * self.depth
        outputs = observation.reals + observation.features
        return EnsembleModel(
            dynamics=MLP.create(generator, [inputs, *hidden], jax.nn.silu, stack),
            dynamics_head=Linear.create(generator, self.width, outputs, 0.1, stack),
            outcome=MLP.create(
                generator, [inputs + observation.features, *hidden[:2]], jax.nn.silu, stack
            ),
            outcome_head=Linear.create(generator, self.width, 2, 0.1, stack),
            observations=Normalizer.identity(observation.reals),
            changes=Normalizer.identity(observation.reals),
            rewards=Normalizer.identity(1),
            bounds=Bounds.blank(observation),
            layouts=layouts,
            settings=self,
        )


class Bounds(Frozen):
    low: Float[Array, " reals"]
    high: Float[Array, " reals"]

    @classmethod
    def blank(cls, layout: Layout) -> Self:
        return cls(*[parameter(np.zeros(layout.reals))] * 2)

    @classmethod
    def around(cls, seen: Summary, layout: Layout, share: float) -> Self:
        margin = share * (seen.high - seen.low)
        # An env may overstep the bounds that it declares.
        low = np.maximum(seen.low - margin, np.minimum(layout.low, seen.low))
        high = np.minimum(seen.high + margin, np.maximum(layout.high, seen.high))
        return cls(parameter(low), parameter(high))


class NextObservation(NamedTuple):
    """Of the normalised change in each continuous dimension, and the class of each discrete one."""

    mean: Float[Array, "*batch reals"]
    log_deviation: Float[Array, "*batch reals"]
    logits: Float[Array, "*batch dimensions classes"]


class EnsembleModel(StackedEnsemble):
    """Row `i` of a batch goes to member `i % members`, in training and in dreams.

    Reward and termination are predicted after the next observation, and from it: where chance
    decides the step, all three must tell the same story.
    """

    dynamics: MLP
    dynamics_head: Linear
    outcome: MLP
    outcome_head: Linear
    observations: Normalizer
    changes: Normalizer
    rewards: Normalizer
    bounds: Bounds
    layouts: Layouts = eqx.field(static=True)
    settings: Ensemble = eqx.field(static=True)

    STACKED = "dynamics", "dynamics_head", "outcome", "outcome_head"

    def loss(self, batch: Batch, keys: PRNGKeyArray) -> Terms:
        reals, following = self.layouts.observation.reals, batch.observations[:, 0]
        inputs = self._inputs(batch.history, batch.actions[:, 0])
        guess = self._distribution(self._by_member(self.dynamics, self.dynamics_head, inputs))

        change = following[:, :reals] - batch.history.observations[:, -1, :reals]
        error = (self.changes(change) - guess.mean) ** 2
        deviation = jnp.exp(guess.log_deviation)
        nll = 0.5 * error / deviation**2 + guess.log_deviation - LOWEST_LOG_DEVIATION
        nll *= jax.lax.stop_gradient(deviation)
        class_loss = -layers.log_likelihood(guess.logits, following[:, reals:])
        outcome = self._outcome(batch.history, inputs, following)
        terms = outcome.losses(batch.rewards[:, 0], batch.terminated[:, 0])
        terms["observation_loss"] = self._mean(jnp.concatenate([nll, class_loss], axis=-1))
        total = terms["observation_loss"] + terms["reward_loss"]
        return {"loss": total + TERMINATION_WEIGHT * terms["termination_loss"], **terms}

    def step(
        self, state: History, action: Float[Array, "batch action"], key: PRNGKeyArray
    ) -> tuple[History, Prediction]:
        noise_key, class_key, ending_key = jax.random.split(key, 3)
        inputs = self._inputs(state, action)
        guess = self._distribution(self._by_member(self.dynamics, self.dynamics_head, inputs))
        noise = jnp.exp(guess.log_deviation) * jax.random.normal(noise_key, guess.mean.shape)
        change = self.changes.restore(guess.mean + self.settings.noise * noise)
        reals = state.observations[:, -1, : change.shape[-1]] + change
        reals = jnp.clip(reals, self.bounds.low, self.bounds.high)
        classes = jax.random.categorical(class_key, guess.logits)
        observation = jnp.concatenate([reals, classes.astype(reals.dtype)], axis=-1)
        outcome = self._outcome(state, inputs, observation).sample(ending_key)
        info = {"disagreement": self._disagreement(inputs, guess)}  # Free unless it is used.
        return state.then(action, observation), Prediction(observation, *outcome, info)

    def adapted(self, statistics: Statistics) -> Self:
        statistics = statistics.spike_scaled()
        seen, layout = statistics.observations, self.layouts.observation
        return dataclasses.replace(
            self,
            observations=Normalizer.of(seen),
            changes=Normalizer.of(statistics.changes),
            rewards=Normalizer.of(statistics.rewards),
            bounds=Bounds.around(seen, layout, self.settings.margin),
        )

    def _mean(self, dimensions: Float[Array, "batch size"]) -> Float[Array, " batch"]:
        """Over the dimensions that it predicts."""
        predicted = ~self.layouts.observation.is_given
        return (
            dimensions.mean(-1)
            if predicted.all()
            else dimensions @ (predicted / max(predicted.sum(), 1))
        )

    def _inputs(
        self, history: History, action: Float[Array, "batch action"]
    ) -> Float[Array, "batch inputs"]:
        past = layers.history_features(self.layouts, history, self.observations)
        return jnp.concatenate([past, layers.features(self.layouts.action, action)], axis=-1)

    def _distribution(self, outputs: Float[Array, "*batch outputs"]) -> NextObservation:
        reals = self.layouts.observation.reals
        mean, spread, logits = jnp.split(outputs, [reals, 2 * reals], axis=-1)
        span = HIGHEST_LOG_DEVIATION - LOWEST_LOG_DEVIATION
        log_deviation = LOWEST_LOG_DEVIATION + span * jax.nn.sigmoid(spread + 1)
        return NextObservation(
            mean, log_deviation, layers.by_dimension(self.layouts.observation, logits)
        )

    def _outcome(
        self,
        history: History,
        inputs: Float[Array, "batch inputs"],
        following: Float[Array, "batch size"],
    ) -> Outcome:
        """It sees the given dimensions as they were, since `step` does not know the next ones."""
        layout = self.layouts.observation
        following = jnp.where(layout.is_given, history.observation, following)
        both = jnp.concatenate([inputs, layers.features(layout, following, self.observations)], -1)
        return Outcome.of(self._by_member(self.outcome, self.outcome_head, both), self.rewards)

    def _by_member(
        self, body: MLP, head: Linear, inputs: Float[Array, "batch inputs"], shift: int = 0
    ) -> Float[Array, "batch outputs"]:
        return from_members(
            head(body(to_members(inputs, self.settings.members, shift))), len(inputs), shift
        )

    def _disagreement(
        self, inputs: Float[Array, "batch inputs"], own: NextObservation
    ) -> Float[Array, " batch"]:
        """With the next member only: one more pass estimates the variance among all of them."""
        other = self._distribution(
            self._by_member(self.dynamics, self.dynamics_head, inputs, shift=1)
        )
        odds = jax.nn.softmax(own.logits) - jax.nn.softmax(other.logits)
        squares = jnp.concatenate([(own.mean - other.mean) ** 2, (odds**2).sum(-1)], axis=-1)
        return jnp.sqrt(self._mean(squares) / 2)
