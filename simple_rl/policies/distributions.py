"""The distribution of a flat action: Gaussian where it is continuous, and else categorical."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from simple_rl.nets.layers import log_likelihood
from simple_rl.spaces.layouts import Layout

HALF_LOG_TWO_PI = 0.5 * float(np.log(2 * np.pi))
UNIFORM = 1e15  # A temperature that drowns every logit but those that are masked.


class Sampling(NamedTuple):
    temperature: float = 1.0  # 0 takes the likeliest action.
    epsilon: float = 0.0  # The chance of a uniformly random action instead.


class Noise(NamedTuple):
    """All the chance in an action. It is drawn apart, so that acting needs no JAX key."""

    normal: Float[Array, "*batch reals"]
    gumbel: Float[Array, "*batch dimensions classes"]
    instead: Float[Array, "*batch action"] | None = None  # An action that overrules the policy's.

    @classmethod
    def on_host(cls, layout: Layout, generator: np.random.Generator, sampling: Sampling) -> "Noise":
        reals, classes = _shapes(layout)
        if generator.random() < sampling.epsilon:
            noise: Any = np.zeros(reals, np.float32), np.zeros(classes, np.float32)
            if layout.mask or layout.rates:  # The policy must still have its say.
                return cls._make(
                    [noise[0], np.float32(UNIFORM * generator.gumbel(size=classes)), None]
                )
            return cls._make([*noise, layout.uniform(generator)])
        noise = generator.normal(size=reals), generator.gumbel(size=classes)
        return cls._make([*(np.float32(sampling.temperature * each) for each in noise), None])

    @classmethod
    def draw(cls, layout: Layout, key: PRNGKeyArray, count: Any, sampling: Sampling) -> "Noise":
        """For a batch of `count`, which may be a shape."""
        reals, classes = ((*np.atleast_1d(count), *shape) for shape in _shapes(layout))
        return _drawn(key, reals, classes, sampling)

    @classmethod
    def none(cls, layout: Layout, *batch: int) -> "Noise":
        """For the likeliest action."""
        return cls(*(jnp.zeros((*batch, *shape)) for shape in _shapes(layout)))


def _shapes(layout: Layout) -> tuple[tuple[int], tuple[int, int]]:
    return (layout.reals,), (len(layout.classes), max(layout.classes, default=1))


def _drawn(
    key: PRNGKeyArray, reals: tuple[int, ...], classes: tuple[int, ...], sampling: Sampling
) -> Noise:
    """Discrete actions are drawn by the Gumbel-max trick, and only they are epsilon-greedy."""
    normal_key, gumbel_key, epsilon_key = jax.random.split(key, 3)
    normal = sampling.temperature * jax.random.normal(normal_key, reals)
    temperature: Any = sampling.temperature
    if sampling.epsilon:
        explores = jax.random.bernoulli(epsilon_key, sampling.epsilon, (*classes[:-2], 1, 1))
        temperature = jnp.where(explores, UNIFORM, temperature)
    return Noise(normal, temperature * jax.random.gumbel(gumbel_key, classes))


class Actions(NamedTuple):
    mean: Float[Array, "*batch reals"]
    log_deviation: Float[Array, " reals"]
    logits: Float[Array, "*batch dimensions classes"]

    def given(self, noise: Noise) -> Float[Array, "*batch action"]:
        """Continuous dimensions may fall outside [-1, 1]: see `clip`."""
        reals = self.mean + jnp.exp(self.log_deviation) * noise.normal
        classes = jnp.argmax(self.logits + noise.gumbel, axis=-1)
        return jnp.concatenate([reals, classes.astype(reals.dtype)], axis=-1)

    def sample(self, key: PRNGKeyArray, sampling: Sampling) -> Float[Array, "*batch action"]:
        return self.given(_drawn(key, self.mean.shape, self.logits.shape, sampling))

    def clip(self, action: Float[Array, "*batch action"]) -> Float[Array, "*batch action"]:
        """What the env gets. Likelihoods are those of the action before this."""
        reals, classes = jnp.split(action, [self.mean.shape[-1]], axis=-1)
        return jnp.concatenate([jnp.clip(reals, -1, 1), classes], axis=-1)

    def unclip(
        self, action: Float[Array, "*batch action"], key: PRNGKeyArray
    ) -> Float[Array, "*batch action"]:
        """Episodes record clipped actions. A new draw from the tail is as good as the lost one."""
        reals, classes = jnp.split(action, [self.mean.shape[-1]], axis=-1)
        side, deviation = jnp.sign(reals), jnp.exp(self.log_deviation)
        edge = jnp.minimum(side * (reals - self.mean) / deviation, 5)
        beyond = jax.random.truncated_normal(key, edge, jnp.inf) - edge
        reals += jnp.where(jnp.abs(reals) > 1 - 1e-6, side * deviation * beyond, 0)
        return jnp.concatenate([reals, classes], axis=-1)

    def log_probability(self, action: Float[Array, "*batch action"]) -> Float[Array, "*batch"]:
        reals, classes = jnp.split(action, [self.mean.shape[-1]], axis=-1)
        distance = (reals - self.mean) * jnp.exp(-self.log_deviation)
        gaussian = -0.5 * distance**2 - self.log_deviation - HALF_LOG_TWO_PI
        return gaussian.sum(-1) + log_likelihood(self.logits, classes).sum(-1)

    def barrier(self) -> Float[Array, "*batch"]:
        """A log barrier: the mean of `-log p` over the discrete actions.

        Unlike entropy, it pulls hardest on the least likely.
        """
        exists = self.logits > -1e29
        nll = jnp.where(exists, -jax.nn.log_softmax(self.logits), 0)
        return (nll.sum(-1) / exists.sum(-1)).sum(-1)

    def noise_penalty(self, deviation: float) -> Float[Array, "*batch"]:
        """Of the noise from this deviation, and of the means beyond the bounds, where clipping
        would swallow the noise.
        """
        beyond = jnp.maximum(jnp.abs(self.mean) - 1, 0)
        return jnp.sum((self.log_deviation - np.log(deviation)) ** 2 + 0.1 * beyond**2, axis=-1)

    def entropy(self) -> Float[Array, "*batch"]:
        logs = jax.nn.log_softmax(self.logits)
        gaussian = (self.log_deviation + 0.5 + HALF_LOG_TWO_PI).sum()
        return gaussian - (jnp.exp(logs) * logs).sum((-2, -1))
