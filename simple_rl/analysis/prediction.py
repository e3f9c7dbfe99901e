"""`load_model`: what would happen if, in the user's own names and units."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from simple_rl.analysis.trained_model import TrainedModel
from simple_rl.core.errors import UsageError, suggestion
from simple_rl.data.batches import History
from simple_rl.models.model import BAND
from simple_rl.spaces.codec import Codec
from simple_rl.spaces.fields import Field
from simple_rl.spaces.layouts import vector_of
from simple_rl.trainer import devices
from simple_rl.trainer.tasks import batch_size


class NamedForecast(NamedTuple):
    """The observations after each action, nested as the env's own, over [candidates, steps]."""

    mean: Any
    low: Any  # Nine readings in ten lie between these two.
    high: Any
    reward: Float[Array, "candidates steps"]
    ended: Float[Array, "candidates steps"]  # The chance that the episode has terminated by then.


class LoadedModel:
    def __init__(self, world: TrainedModel) -> None:
        self.observation_space, self.action_space = (codec.space for codec in world.codecs)
        self.history = world.simulator.frames  # How many of the latest observations it reads.
        self._world = world

    def predict(
        self,
        observations: Any,
        past_actions: Any,
        actions: Any,
        given: Mapping[Any, Any] | None = None,
        samples: int | None = None,
        seed: Any = 0,
    ) -> NamedForecast:
        """Runs each candidate sequence of actions from one past. It works under jit and grad.

        Args:
          observations: the past, oldest first: each part is [rows, ...]. One row is enough.
          past_actions: those between the rows: [rows - 1, ...]. None for one row.
          actions: [candidates, steps, ...]. The first is applied at the past's last row.
          given: by key, given parts after each action: [steps, ...], or with candidates first.
            Those that are left out stand still.
          samples: dreams for each candidate, of a model that is sampled. By default one a member.
          seed: of those dreams.
        """
        world, (seeing, acting) = self._world, self._world.codecs
        try:
            with devices.single_precision():
                seen = _flat(seeing, self._with_context(observations), 1)
                planned = _flat(acting, actions, 2)
                before = (
                    jnp.zeros((0, acting.layout.size))
                    if past_actions is None
                    else _flat(acting, past_actions, 1)
                )
                if not (rows := batch_size(seen)) or len(before) != rows - 1:
                    raise ValueError(
                        f"past_actions must be those between the {rows} observations, so one "
                        f"fewer, and there are {len(before)}"
                    )
                history = world.padded(jax.tree.map(lambda x: x[None], History(seen, before)))
                history = jax.tree.map(lambda x: jnp.repeat(x, len(planned), axis=0), history)
                known = self._known(given or {}, history, planned.shape[:2])
                run = world.forecast(history, planned, known, samples or 1, seed)
                bounds = (
                    optax.tree.add_scale(run.mean, x, run.deviation) for x in (0, -BAND, BAND)
                )
                mean, low, high = map(jax.vmap(jax.vmap(seeing.trace)), bounds)
        except ValueError as error:
            raise UsageError(f"cannot predict: {error}") from error
        rewarded = world.settings.trains_policy  # Otherwise the log says nothing of what is good.
        reward = run.reward * rewarded
        if world.settings.log.context:  # Later steps would take the usual value of what is unknown.
            reward = jnp.where(jnp.isnan(reward[:, :1]), jnp.nan, reward)
        return NamedForecast(mean, low, high, reward, run.ended * rewarded)

    def _with_context(self, observations: Any) -> Any:
        """The model reads none of a log's context, so what is left out counts as unknown."""
        log = self._world.settings.log
        if not (log.context or log.ahead) or not isinstance(observations, Mapping):
            return observations
        rows = max(map(len, observations.values()), default=0)
        unknown = dict.fromkeys([*log.context, *log.coming], np.full(rows, np.nan))
        return {**unknown, **observations}

    def _known(self, given: Mapping[Any, Any], history: History, shape: tuple[int, ...]) -> Array:
        codec, last = self._world.codecs.observation, vector_of(history.observation)
        if not codec.layout.given and not given:
            return jnp.zeros((*shape, codec.layout.size))
        # A NaN is no reading, so the last good one stands.
        still = jnp.full_like(last, jnp.nan) if self._world.simulator.masked else last
        known = jnp.broadcast_to(still[:, None], (*shape, codec.layout.size))
        for key, values in given.items():
            dimensions = np.array(codec.dimensions([key]))
            if not np.isin(dimensions, codec.layout.given).all():
                raise ValueError(f"{key!r} is predicted, not given")
            array = jnp.asarray(values, jnp.float32)
            array = (
                array
                if len(dimensions) > 1 or array.shape[-2:] == (shape[1], 1)
                else array[..., None]
            )
            array = jnp.broadcast_to(array, (*shape, len(dimensions))) - np.float32(
                codec.offsets()[dimensions]
            )
            known = known.at[..., dimensions].set(array)
        return known


def load_model(run: str | os.PathLike[str]) -> LoadedModel:
    """The run's latest world model. Reading the run's config runs the code that it imports."""
    return LoadedModel(TrainedModel(run))


def _flat(codec: Codec, value: Any, leading: int) -> Any:
    if codec.layout.frame:
        rows = len(_part(value, codec.cameras[0]))
        return jax.tree.map(jnp.asarray, codec.encode(codec.split(value, (rows,))))
    parts: list[Array] = []
    for field in codec.fields:
        if field is codec.beside:
            parts.append(jnp.ones((len(parts[0]), field.size)))
            continue
        array = jnp.asarray(_part(value, field), jnp.float32)
        if array.shape[leading:] != field.shape or array.ndim < leading:
            axes = ["rows"] if leading == 1 else ["candidates", "steps"]
            wanted = ", ".join(map(str, [*axes, *field.shape]))
            raise ValueError(f"{field.name} has shape {array.shape}, and needs [{wanted}]")
        scaled = (array - np.float32(field.offset)) / np.float32(
            np.where(field.scale > 0, field.scale, 1)
        )
        parts.append(scaled.reshape(*array.shape[:leading], field.size))
    if len(shapes := {part.shape[:leading] for part in parts}) > 1:
        raise ValueError(
            f"the parts of {codec.fields[0].name.split('/')[0]} differ in length: {sorted(shapes)}"
        )
    return jnp.concatenate(parts, axis=-1)


def _part(value: Any, field: Field) -> Any:
    for key in field.path:
        try:
            value = value[key]
        except (KeyError, IndexError, TypeError):
            hint = suggestion(str(key), map(str, value)) if isinstance(value, Mapping) else ""
            raise ValueError(
                f"{field.name} is missing{hint.replace('did you mean', 'is it')}"
            ) from None
    return value if isinstance(value, jax.Array | list | tuple) else np.asarray(value)
