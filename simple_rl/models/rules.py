"""What the user knows of the env's rewards and terminations, which replaces what was learned."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from simple_rl.core.errors import UsageError
from simple_rl.data.batches import Observations
from simple_rl.data.episodes import EpisodeBatch
from simple_rl.data.replay import filled
from simple_rl.models.model import Prediction
from simple_rl.spaces.codec import Codecs
from simple_rl.trainer import devices

Rule = Callable[[Any, Any, Any], Any]  # Of one (observation, action, next observation).


@dataclass(frozen=True, eq=False)
class Rules:
    """Under `tracking`, the reward is minus the weighted sum of the errors of `Layout.tracks`."""

    codecs: Codecs
    reward_fn: Rule | None = None
    done_fn: Rule | None = None
    reward_clip: float | None = None  # As the model learned its own rewards.
    tracking: bool = False

    @property
    def knows_reward(self) -> bool:
        return bool(self.reward_fn or self.tracking)

    def reward(self, before: Observations, action: Array, after: Observations) -> Array:
        if self.reward_fn:
            return self._each(self.reward_fn, before, action, after).astype(jnp.float32)
        layout = self.codecs.observation.layout
        weights = layout.weights or [1.0] * len(layout.tracks)
        errors = (
            weight * abs(after[:, reading] - (number if setpoint is None else before[:, setpoint]))
            for weight, (reading, setpoint, number) in zip(weights, layout.tracks, strict=True)
        )
        return -sum(errors)  # type: ignore[return-value]

    @functools.cached_property
    def read(self) -> tuple[int, ...]:
        """The dimensions of a flat observation that the known reward depends on."""
        seen, taken = (layout.size for layout in self.codecs.layouts)
        if not self.knows_reward:
            return ()
        probes: Any = np.float32(1 + 1e6 * np.vstack([np.zeros(seen), np.eye(seen), -np.eye(seen)]))
        with jax.ensure_compile_time_eval():
            rewards = np.asarray(self.reward(probes, jnp.ones((len(probes), taken)), probes))
        return tuple(np.flatnonzero((rewards[1:] != rewards[0]).reshape(2, -1).any(0)).tolist())

    def apply(
        self, before: Observations, action: Float[Array, "batch action"], prediction: Prediction
    ) -> Prediction:
        step = before, action, prediction.observation
        if self.knows_reward:
            reward, limit = self.reward(*step), self.reward_clip
            prediction = prediction._replace(reward=reward.clip(-limit, limit) if limit else reward)
        if self.done_fn:
            prediction = prediction._replace(terminated=self._each(self.done_fn, *step) != 0)
        return prediction

    def rewarded(self, batch: EpisodeBatch) -> EpisodeBatch:
        """Recorded steps with the known reward. A bad reading counts as the last good one."""
        seen = np.apply_along_axis(filled, 0, self.codecs.observation.encode(batch.arrays))
        rows, actions = batch.positions()[0], self.codecs.action.encode(batch.arrays)
        with devices.single_precision():
            rewards = np.asarray(self.reward(seen[rows], actions, seen[rows + 1]), float)
        return batch._replace(arrays=batch.arrays | {"rewards": rewards})

    def check(self) -> None:
        observation, action = (
            each.make(lambda shape, kind: jax.ShapeDtypeStruct((1, *shape), kind))
            for each in self.codecs.layouts
        )
        for name, rule in {"reward_fn": self.reward_fn, "done_fn": self.done_fn}.items():
            try:
                if rule:
                    jax.eval_shape(
                        functools.partial(self._each, rule), observation, action, observation
                    )
            except Exception as error:
                raise UsageError(
                    f"SimPLe.{name} must map (observation, action, next_observation) to one value "
                    f"with jax.numpy; it raised {type(error).__name__}: {error}".splitlines()[0]
                ) from error

    def _each(self, rule: Rule, before: Observations, action: Array, after: Observations) -> Array:
        seen, taken = (codec.trace for codec in self.codecs)

        def one(before: Array, action: Array, after: Array) -> Array:
            return jnp.asarray(rule(seen(before), taken(action), seen(after))).reshape(())

        return jax.vmap(one)(before, action, after)
