"""`load_model`: what would happen if, in the user's own names and units."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from simple_rl.analysis.trained_model import TrainedModel
from simple_rl.core.errors import UsageError, suggestion
from simple_rl.data.batches import History
from simple_rl.models.model import BAND, Forecast, Prediction, WorldModel
from simple_rl.models.recurrent import RecurrentModel
from simple_rl.run.imagination import World
from simple_rl.spaces.codec import Codec
from simple_rl.spaces.fields import Field
from simple_rl.spaces.layouts import vector_of, with_entries
from simple_rl.trainer import devices
from simple_rl.trainer.compiling import compiled
from simple_rl.trainer.tasks import batch_size

Flat = Float[Array, "batch steps size"]


class Forecast(NamedTuple):
    """The observations after each action, nested as the env's own, over [candidates, steps]."""

    mean: Any
    low: Any  # Nine readings in ten lie between these two.
    high: Any
    reward: Float[Array, "candidates steps"]
    ended: Float[Array, "candidates steps"]  # The chance that the episode has terminated by then.


class LoadedModel:
    def __init__(self, world: TrainedModel) -> None:
        self.observation_space, self.action_space = (codec.space for codec in world.codecs)
        self.history = world.recipe.frames  # How many of the latest observations it reads.
        self._world = world

    def predict(
        self,
        observations: Any,
        past_actions: Any,
        actions: Any,
        given: Mapping[Any, Any] | None = None,
        samples: int | None = None,
        seed: Any = 0,
    ) -> Forecast:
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
        seeing, acting = self._world.codecs
        try:
            with devices.single_precision():
                seen, planned = _flat(seeing, observations, 1), _flat(acting, actions, 2)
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
                history = self.padded(jax.tree.map(lambda x: x[None], History(seen, before)))
                history = jax.tree.map(lambda x: jnp.repeat(x, len(planned), axis=0), history)
                known = self._known(given or {}, history, planned.shape[:2])
                run = self.free_run(history, planned, known, samples, seed)
                bounds = (
                    optax.tree.add_scale(run.mean, x, run.deviation) for x in (0, -BAND, BAND)
                )
                mean, low, high = map(jax.vmap(jax.vmap(seeing.trace)), bounds)
        except ValueError as error:
            raise UsageError(f"cannot predict: {error}") from error
        return Forecast(mean, low, high, run.reward, run.ended)

    def padded(self, history: History) -> History:
        """As long as the model reads. What is lacking is as before an episode's start."""
        lack = max(self.history - history.actions.shape[1] - 1, 0)
        blank = self._world.codecs.layouts.action.blank * (
            np.nan if self._world.recipe.masked else 1
        )
        start = History.first(
            jax.tree.map(lambda x: x[:, 0], history.observations), blank, lack + 1
        )
        return History(*_joined(tuple(start.past), tuple(history))).latest(self.history)

    def free_run(
        self,
        history: History,
        actions: Flat,
        given: Flat,
        samples: int | None = None,
        seed: Any = 0,
    ) -> Forecast:
        """On flat arrays, from a history for each row. It reads only `given`'s given entries."""
        world = self._world
        rewarded = world.settings.trains_policy
        reals = world.codecs.layouts.observation.reals
        run = compiled(
            "free_run", _free_run, world.recipe, samples or world.members, reals, rewarded
        )
        with devices.single_precision():
            found: Forecast = run(world.arrays.model, history, actions, given, seed)
        return found

    def _known(self, given: Mapping[Any, Any], history: History, shape: tuple[int, ...]) -> Flat:
        codec, last = self._world.codecs.observation, vector_of(history.observation)
        if not codec.layout.given and not given:
            return jnp.zeros((*shape, codec.layout.size))
        # A NaN is no reading, so the last good one stands.
        still = jnp.full_like(last, jnp.nan) if self._world.recipe.masked else last
        known = jnp.broadcast_to(still[:, None], (*shape, codec.layout.size))
        for key, values in given.items():
            entries = np.array(codec.entries([key]))
            if not np.isin(entries, codec.layout.given).all():
                raise ValueError(f"{key!r} is predicted, not given")
            array = jnp.asarray(values, jnp.float32)
            array = (
                array if len(entries) > 1 or array.shape[-2:] == (shape[1], 1) else array[..., None]
            )
            array = jnp.broadcast_to(array, (*shape, len(entries))) - np.float32(
                codec.offsets()[entries]
            )
            known = known.at[..., entries].set(array)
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


def _joined(earlier: Any, later: Any) -> Any:
    return jax.tree.map(lambda *pair: jnp.concatenate(pair, axis=1), earlier, later)


def _free_run(
    world: World,
    samples: int,
    reals: int,
    rewarded: bool,
    model: WorldModel,
    history: History,
    actions: Flat,
    given: Flat,
    seed: Int[Array, ""],
) -> Forecast:
    if isinstance(model, RecurrentModel):
        run = model.free_run(history, actions, given)
    else:
        run = _sampled(world, samples, reals, model, history, actions, given, seed)
    if world.rules:
        before = jax.tree.map(
            lambda x: x[:, :-1], _joined(history.latest(1).observations, run.mean)
        )
        learned = Prediction(run.mean, run.reward, run.ended, {})
        _, reward, ended, _ = jax.vmap(world.rules.apply)(before, actions, learned)
        run = run._replace(reward=reward, ended=jax.lax.cummax(ended.astype(jnp.float32), 1))
    return (
        run
        if rewarded
        else run._replace(reward=jnp.zeros(actions.shape[:2]), ended=jnp.zeros(actions.shape[:2]))
    )


def _sampled(
    world: World,
    samples: int,
    reals: int,
    model: WorldModel,
    history: History,
    actions: Flat,
    given: Flat,
    seed: Int[Array, ""],
) -> Forecast:
    """The moments of several dreams of each row."""

    def step(state: Any, each: tuple[Array, Array, Array]) -> tuple[Any, Any]:
        action, known, number = (
            jnp.repeat(each[0], samples, 0),
            jnp.repeat(each[1], samples, 0),
            each[2],
        )
        key = devices.key_at(seed, number)
        if world.given:
            state, prediction = model.step_given(
                state, action, key, lambda x: with_entries(x, world.given, known)
            )
        else:
            state, prediction = model.step(state, action, key)
        return state, (prediction.observation, prediction.reward, prediction.terminated)

    first = model.begin(jax.tree.map(lambda x: jnp.repeat(x, samples, axis=0), history))
    steps = actions.swapaxes(0, 1), given.swapaxes(0, 1), jnp.arange(actions.shape[1])
    _, dreamed = jax.lax.scan(step, first, steps)
    seen, rewards, ends = jax.tree.map(
        lambda x: jnp.float32(x.swapaxes(0, 1).reshape(-1, samples, len(x), *x.shape[2:])), dreamed
    )
    moments = jax.tree.map(lambda x: _moments(x, reals), seen)
    mean, deviation = jax.tree.transpose(jax.tree.structure(seen), None, moments)
    return Forecast(mean, deviation, rewards.mean(1), jax.lax.cummax(ends, 2).mean(1))


def _moments(seen: Float[Array, "batch samples steps *shape"], reals: int) -> tuple[Array, Array]:
    mean, deviation = seen.mean(1), jnp.sqrt(seen.var(1, ddof=min(seen.shape[1] - 1, 1)) + 1e-30)
    if seen.ndim == 4:  # No frames: its discrete entries take the class that most dreams have.
        votes = (seen[:, :, None, :, reals:] == seen[:, None, :, :, reals:]).sum(1)
        likeliest = jnp.take_along_axis(seen[..., reals:], votes.argmax(1)[:, None], axis=1)[:, 0]
        mean, deviation = mean.at[..., reals:].set(likeliest), deviation.at[..., reals:].set(0)
    return mean, deviation
