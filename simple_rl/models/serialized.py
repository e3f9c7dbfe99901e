"""A world model that is a language model over interleaved observation and action symbols."""

from dataclasses import dataclass, replace
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from simple_rl.config.binding import part
from simple_rl.config.types import Share
from simple_rl.data.batches import Batch, History
from simple_rl.data.statistics import Statistics
from simple_rl.models.model import ModelSettings, Prediction, WorldModel
from simple_rl.models.outcomes import Outcome
from simple_rl.nets.layers import Linear, Normalizer, log_likelihood
from simple_rl.nets.transformer import Transformer, Trunk, smooth_basis
from simple_rl.spaces.layouts import Layouts
from simple_rl.trainer.tasks import Terms, Weighted


@dataclass(frozen=True)
class Serialized(ModelSettings):
    transformer: Transformer = part("Transformer", Transformer())
    significance_decay: Share = 0.8

    @property
    def history(self) -> int:  # type: ignore[override]
        return self.transformer.history

    def create(self, layouts: Layouts, generator: np.random.Generator) -> "SerializedModel":
        width, vocabulary = self.transformer.width, self.transformer.vocabulary
        return SerializedModel(
            trunk=self.transformer.create(layouts, generator),
            symbol_head=Linear.create(generator, width, vocabulary, gain=0.1),
            outcome_head=Linear.create(generator, width, 2, gain=0.1),
            rewards=Normalizer.identity(1),
            significance_decay=self.significance_decay,
        )


class SerializedModel(WorldModel):
    """Reward and termination are read off the last symbol of the observation after them."""

    trunk: Trunk
    symbol_head: Linear
    outcome_head: Linear
    rewards: Normalizer
    significance_decay: float = eqx.field(static=True)

    def loss(self, batch: Batch, keys: PRNGKeyArray) -> Terms:
        serializers, history = self.trunk.serializers, batch.history
        length, frames = serializers.observation.length, history.observations.shape[1]
        observations = jnp.concatenate([history.observations, batch.observations], axis=1)
        actions = jnp.concatenate([history.actions, batch.actions], axis=1)
        symbols = serializers.encode(History(observations, actions))
        hidden = self.trunk(symbols)
        # Where the observations that follow an action stand: [frames, length].
        at = serializers.step_length * np.arange(1, frames + 1)[:, None] + np.arange(length)
        logits = self._logits(hidden[:, at - 1], serializers.observation.choices)
        nll = -log_likelihood(logits, symbols[:, at])
        real = jnp.concatenate([batch.history_mask, batch.mask], axis=1)
        weights = real[..., None] * self.significance_decay**serializers.observation.significance

        outcome = Outcome.of(self.outcome_head(hidden[:, -1]), self.rewards)
        terms = outcome.losses(batch.rewards[:, 0], batch.terminated[:, 0])
        both = (terms["reward_loss"] + terms["termination_loss"])[:, None, None]
        return {
            "loss": Weighted(nll + both, weights),
            "observation_loss": Weighted(nll, weights),
            **terms,
        }

    def step(
        self, state: History, action: Float[Array, "batch action"], key: PRNGKeyArray
    ) -> tuple[History, Prediction]:
        serializers = self.trunk.serializers
        symbol_key, ending_key = jax.random.split(key)
        prompt = jnp.concatenate([serializers.encode(state), serializers.action.encode(action)], 1)
        shape = serializers.observation.length, len(action), serializers.observation.vocabulary
        symbols, hidden = self.decode(prompt, jax.random.gumbel(symbol_key, shape))
        observation = serializers.observation.decode(symbols)
        outcome = Outcome.of(self.outcome_head(hidden), self.rewards).sample(ending_key)
        return state.then(action, observation), Prediction(observation, *outcome, info={})

    def decode(
        self, prompt: Int[Array, "batch symbols"], gumbel: Float[Array, "length batch vocabulary"]
    ) -> tuple[Int[Array, "batch length"], Float[Array, "batch width"]]:
        """Samples one observation, a symbol at a time, each a single position's work."""

        def sample(carry: Any, place: Any) -> tuple[Any, Array]:
            (hidden, cache), (position, choices, noise) = carry, place
            symbol = jnp.argmax(self._logits(hidden, choices) + noise, axis=-1)
            hidden, cache = self.trunk.resume(symbol[:, None], cache, position)
            return (hidden[:, 0], cache), symbol

        hidden, cache = self.trunk.resume(prompt, self.trunk.empty_cache(len(prompt)), 0)
        positions = prompt.shape[1] + jnp.arange(len(gumbel))
        places = positions, self.trunk.serializers.observation.choices, gumbel
        (last, _), symbols = jax.lax.scan(sample, (hidden[:, -1], cache), places)
        return symbols.T, last

    def adapted(self, statistics: Statistics) -> Self:
        return replace(self, rewards=Normalizer.of(statistics.rewards))

    def _logits(
        self, hidden: Float[Array, "*batch width"], choices: Any
    ) -> Float[Array, "*batch vocabulary"]:
        vocabulary = self.trunk.serializers.observation.vocabulary
        logits = self.symbol_head(hidden) @ smooth_basis(vocabulary)
        return jnp.where(jnp.arange(vocabulary) < choices[..., None], logits, -1e30)
