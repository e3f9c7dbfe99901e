"""An ensemble of nonlinear state-space models, for plants with lags, dead time and noisy sensors.

    x[0] = encoder(past rows)        x[t+1] = x[t] + g * (tanh(f(x[t], u[t])) - x[t])
    y[t] = head(x[t]) + d[t] + e[t]  with d an AR(1) disturbance, and e white sensor noise

It is trained on the error of its own free runs, as a subspace encoder is (Beintema et al., 2021).
A network can memorise a short log, and be far out on the next one. So each member also has an ARX
model, and the two are blended by their held-out errors.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from simple_rl.config.types import Count, Depth, Size, Weight, Width
from simple_rl.data.batches import Batch, Buffer, History, Table, forward_filled
from simple_rl.data.statistics import Statistics
from simple_rl.models.arx import ARX, Regressors, cross_validated
from simple_rl.models.model import BAND, Forecast, ModelSettings, Prediction, StackedEnsemble
from simple_rl.models.outcomes import Outcome
from simple_rl.nets import layers
from simple_rl.nets.layers import Normalizer, parameter
from simple_rl.nets.state_space import (
    NoiseModel,
    ResidualMLP,
    StateSpace,
    from_members,
    median,
    to_members,
)
from simple_rl.spaces.layouts import Layout, Layouts
from simple_rl.trainer import devices
from simple_rl.trainer.compiling import compiled
from simple_rl.trainer.tasks import Frozen, Terms, Weighted

ENCODED_ROWS = 10  # With more, the encoder would recognise where in a short log it is.
OUTCOME_STEPS = 8  # Of a window, from which reward and termination are learned.
USABLE = 0.25  # The most that a linear model may err, in standard deviations, to be dreamed by.
QUARTILE = 0.6745  # Of a standard normal.
LINEAR_STEPS, LINEAR_RUNS, CALIBRATION_RUNS = 20_000, 256, 128  # The most that are drawn.
OUTLIER = 4.0  # In standard deviations. A larger error pulls no harder.

Flat = Float[Array, "*batch size"]
Reals = Float[Array, "*batch reals"]


@dataclass(frozen=True)
class Recurrent(ModelSettings):
    masks_readings = skips_setpoints = True
    members: Depth = 5
    state: Width = 8
    width: Width = 32
    history: Depth = 20
    steps: Size = 80  # Of the free run that it is trained on.
    delays: Depth = 4  # The latest actions that act directly. A longer dead time takes states.
    linear: bool = True  # Whether it may fall back on a linear model.
    noise: Weight = 1.0  # The share of the disturbance and the sensors' noise that dreams sample.
    held_out_members: Count = 0  # They never train a policy, and so can evaluate it.

    def __post_init__(self) -> None:
        if self.held_out_members >= self.members:
            raise ValueError("held_out_members must be fewer than members")

    def create(self, layouts: Layouts, generator: np.random.Generator) -> "RecurrentModel":
        (observation, action), members = layouts, self.members
        past = layers.history_width(layouts, min(self.history, ENCODED_ROWS)) + observation.reals
        inputs = action.features + observation.features
        drive = self.delays * action.features + observation.features
        around = 2 * self.state + 2 * observation.features + observation.reals + action.features
        sizes = members, self.state, self.width
        return RecurrentModel(
            core=StateSpace.create(generator, past, drive, observation.features, *sizes),
            disturbance=NoiseModel.create(members, observation.reals),
            outcome=ResidualMLP.create(generator, around, self.width, 2, members),
            observations=Normalizer.identity(observation.reals),
            changes=Normalizer.identity(observation.reals),
            actions=Normalizer.identity(action.reals),
            rewards=Normalizer.identity(1),
            linear=ARX.blank(members, self.history, observation.reals, inputs),
            fit=Fit(*[parameter(np.ones(observation.reals))] * 4),
            layouts=layouts,
            settings=self,
        )


class Fit(Frozen):
    """What was measured of each reading."""

    linear_error: Float[Array, " reals"]  # For these two, see `cross_validated`.
    generalization_gap: Float[Array, " reals"]
    blend_weight: Float[Array, " reals"]  # The networks' share in the blend.
    calibration_scale: Float[Array, " reals"]  # On the learned noise, to cover held-out errors.


class Latent(NamedTuple):
    """One member's, of each row."""

    hidden: Float[Array, "batch state"]
    offset: Reals  # The disturbance, normalised.


class RecurrentState(NamedTuple):
    own: Latent
    next_members: Latent  # Only for the disagreement. It costs nothing where that is not used.
    observation: Flat
    actions: Float[Array, "batch delays-1 features"]
    outputs: Float[Array, "batch history reals"]  # The linear model's past.
    inputs: Float[Array, "batch history-1 inputs"]


class RecurrentModel(StackedEnsemble):
    """Row `i` of a batch goes to member `i % members`. A NaN in a batch is an unknown value."""

    core: StateSpace
    disturbance: NoiseModel
    outcome: ResidualMLP
    observations: Normalizer
    changes: Normalizer
    actions: Normalizer
    rewards: Normalizer
    linear: ARX
    fit: Fit
    layouts: Layouts = eqx.field(static=True)
    settings: Recurrent = eqx.field(static=True)
    linear_members: int = eqx.field(static=True, default=0)  # See `training_members`.

    STACKED = "core", "disturbance", "outcome", "linear"

    def loss(self, batch: Batch, keys: PRNGKeyArray) -> Terms:
        layout, count = self.layouts.observation, len(batch.mask)
        batch = jax.tree.map(lambda x: to_members(x, self.settings.members), batch)
        hidden, output, seen = self._run(batch.history, batch.actions, batch.observations)
        reals, known = layout.reals, ~jnp.isnan(batch.observations) & ~layout.is_given
        following = seen[:, :, 1:]
        errors = self.observations(following[..., :reals]) - output[..., :reals]
        deviation = jnp.sqrt(self.disturbance.variances(errors.shape[2]))[:, None]
        # Weighted by its own deviation (beta-NLL), so that distant steps count too.
        nll = optax.huber_loss(errors / deviation, delta=OUTLIER) + jnp.log(deviation)
        nll *= jax.lax.stop_gradient(deviation)
        logits = layers.by_dimension(layout, output[..., reals:])
        class_loss = -layers.log_likelihood(logits, following[..., reals:])

        near, first = slice(OUTCOME_STEPS), slice(OUTCOME_STEPS + 1)
        outputs = self._outcomes(hidden[:, :, first], seen[:, :, first], batch.actions[:, :, near])
        outcome = self._outcome(outputs).losses(
            batch.rewards[:, :, near], batch.terminated[:, :, near]
        )

        def mean(values: Array, weights: Array) -> Array:
            axes = tuple(range(2, values.ndim))
            return from_members(
                (values * weights).sum(axes) / jnp.maximum(weights.sum(axes), 1), count
            )

        weights = known & batch.mask[..., None]
        terms = {
            "observation_loss": mean(jnp.concatenate([nll, class_loss], axis=-1), weights),
            "error": mean(jnp.concatenate([errors**2, class_loss], axis=-1), weights),
            **{name: mean(loss, batch.mask[:, :, near]) for name, loss in outcome.items()},
        }
        terms["loss"] = terms["observation_loss"] + terms["reward_loss"] + terms["termination_loss"]
        steps = from_members(batch.mask.mean(-1), count)
        return {name: Weighted(values, steps) for name, values in terms.items()}

    def forecast(
        self,
        history: History,
        actions: Flat,
        given: Flat,
        layout: Layout,
        key: PRNGKeyArray,
        samples: int,
    ) -> Forecast:
        """In closed form, with each member's noiseless run as a sample."""
        members, reals, fit = self.settings.members, layout.reals, self.fit
        hidden, output, seen, linear = self._both(history, actions, given)
        noise = self.disturbance.variances(actions.shape[1]).mean(0) * fit.calibration_scale**2
        # The linear members share most rows, so they differ less than they err (the jackknife).
        # By medians, since one that was blind to the log's only move of an action is far out.
        middle = median(linear)
        spread = (members - 1) * (median(jnp.abs(linear - middle)) / QUARTILE) ** 2
        epistemic = fit.blend_weight * output[..., :reals].var(0) + (1 - fit.blend_weight) * spread
        deviation = jnp.sqrt(noise + epistemic + 1e-12) * self.observations.scale
        deviation = jnp.pad(deviation, [(0, 0), (0, 0), (0, len(layout.classes))])

        def observed(output: Array, linear: Reals) -> Flat:
            blend = fit.blend_weight * output[..., :reals] + (1 - fit.blend_weight) * linear
            classes = layers.by_dimension(layout, output[..., reals:]).argmax(-1)
            predicted = jnp.concatenate([self._restored(blend), classes], axis=-1)
            return jnp.where(layout.is_given, seen[0, :, 1:], predicted)

        mean = observed(output.mean(0), middle)
        rows = _stacked(members, (seen[0].at[:, 1:].set(mean), actions))
        outcome = self._outcome(self._outcomes(hidden, *rows))
        return Forecast(
            mean,
            deviation * ~layout.is_given,
            reward=outcome.mean_reward.mean(0),
            ended=1 - jnp.cumprod(jax.nn.sigmoid(-outcome.logit), axis=-1).mean(0),
            samples=observed(output, linear).swapaxes(0, 1),
        )

    def training_members(self) -> Self:
        """Beyond its log a network levels off, where a plant may not. So two in five of these
        members predict by their ARX models alone, where those fit at all.
        """
        count = self.settings.members - self.settings.held_out_members
        linear = 2 * count // 5 * self.settings.linear
        return dataclasses.replace(super().training_members(), linear_members=linear)

    def fitted(self, buffer: Buffer) -> Self:
        if not self.settings.linear:
            return self

        def evenly(most: int, steps: int) -> Regressors:
            rows, read = buffer.training.all(), compiled("regressors", _regressors, steps)
            rows = rows[:: len(rows) // most + 1]
            return Regressors(*jax.device_get(read(self, buffer.table, rows)))

        examples = evenly(LINEAR_STEPS, 1), evenly(LINEAR_RUNS, self.settings.steps)
        linear, *measured = cross_validated(*examples, self.settings.members)
        error, gap = map(parameter, measured)
        fit = dataclasses.replace(self.fit, linear_error=error, generalization_gap=gap)
        return dataclasses.replace(self, linear=linear, fit=fit)

    def calibrated(self, buffer: Buffer) -> Self:
        fit = compiled("calibration", RecurrentModel._calibration)(self, buffer)
        return dataclasses.replace(self, fit=fit)

    def _calibration(self, buffer: Buffer) -> Fit:
        """The blend by held-out errors, and a noise that is wide enough to cover them."""
        rows, fit = buffer.held_out.draw(devices.key_at(0), CALIBRATION_RUNS), self.fit
        batch = buffer.table.batch(rows, self.settings.history, self.settings.steps, masked=True)
        _, output, _, linear = self._both(batch.history, batch.actions, batch.observations)
        truth = self.regressors(batch).following
        networks, linear = output[..., : truth.shape[-1]].mean(0), median(linear)
        squares = [
            jnp.nan_to_num(jnp.nanmean((x - truth) ** 2, (0, 1))) + 1e-12
            for x in (networks, linear)
        ]
        # In a poor log, held-out rows flatter the networks: they lie between learned ones.
        # And a few stretches may flatter a linear model, which all the others show to be wrong.
        odds = squares[0] * fit.generalization_gap**4 / jnp.maximum(squares[1], fit.linear_error**2)
        weight = 1 / (1 + jnp.minimum(odds, 1e6) ** 3) if self.settings.linear else fit.blend_weight
        errors = weight * networks + (1 - weight) * linear - truth
        misses = jnp.abs(errors) / jnp.sqrt(self.disturbance.variances(truth.shape[1]).mean(0))
        scale = jnp.nanquantile(jax.lax.collapse(misses, 0, 2), 0.9, axis=0) / BAND
        scale = jnp.maximum(jnp.nan_to_num(scale), weight)
        return dataclasses.replace(fit, blend_weight=weight, calibration_scale=scale)

    def regressors(self, batch: Batch) -> Regressors:
        """A batch as the ARX model reads it."""
        seen = jnp.concatenate([batch.history.observations, batch.observations], axis=1)
        actions = jnp.concatenate([batch.history.actions, batch.actions], axis=1)
        past = self._outputs(batch.history.observations)
        inputs = self._inputs(seen[:, :-1], actions)
        following = jnp.where(batch.mask[..., None], self._outputs(batch.observations), jnp.nan)
        return Regressors._make([past, inputs, following])

    def begin(self, history: History) -> RecurrentState:
        history = self._completed(history)

        def latent(shift: int) -> Latent:
            ours = jax.tree.map(lambda x: to_members(x, self.settings.members, shift), history)
            hidden, offset = (
                from_members(x, len(history.actions), shift) for x in self._encoded(ours)
            )
            return Latent(hidden, self._blend_weights(len(offset)) * offset)

        past = (
            self._outputs(history.observations),
            self._inputs(history.past.observations, history.actions),
        )
        return RecurrentState(
            latent(0), latent(1), history.observation, self._delayed(history.actions), *past
        )

    def observe(self, state: RecurrentState, observation: Flat) -> RecurrentState:
        return state._replace(observation=observation)

    def step(
        self, state: RecurrentState, action: Flat, key: PRNGKeyArray
    ) -> tuple[RecurrentState, Prediction]:
        layout, members, count = self.layouts.observation, self.settings.members, len(action)
        noise_key, class_key, ending_key = jax.random.split(key, 3)
        actions = jnp.concatenate([state.actions, self._action_features(action)[:, None]], axis=1)
        inputs = jnp.concatenate(
            [state.inputs, self._inputs(state.observation, action)[:, None]], 1
        )
        drive = jnp.concatenate([jax.lax.collapse(state.actions, 1), inputs[:, -1]], axis=-1)
        linear = state.outputs[:, -1:]
        if self.settings.linear:
            past = to_members(state.outputs, members), to_members(inputs, members)
            linear = from_members(jax.vmap(ARX.run)(self.linear, *past), count)
        outputs = jnp.concatenate([state.outputs[:, 1:], linear], axis=1)
        noise = jax.random.normal(noise_key, (count, 2, layout.reals))
        noise *= self.settings.noise * self.fit.calibration_scale

        def advanced(latent: Latent, shift: int) -> tuple[Latent, Array, Array, Array]:
            (hidden, offset), x, chance = jax.tree.map(
                lambda x: to_members(x, members, shift), (latent, drive, noise)
            )
            following = self.core.transition(hidden, self.core.drives(x))
            drifted, sensor = self.disturbance.step(offset, chance[:, :, 0], chance[:, :, 1])
            before, after = self.core.output(hidden), self.core.output(following)
            change = (
                (after - before)[..., : layout.reals]
                + self.disturbance.decayed(offset, 1)[:, :, 0]
                - offset
            )
            found = Latent(following, drifted), after, drifted + sensor, change
            return jax.tree.map(lambda x: from_members(x, count, shift), found)  # type: ignore[no-any-return]

        own, output, added, change = advanced(state.own, 0)
        other, _, _, other_change = advanced(state.next_members, 1)
        classes = jax.random.categorical(
            class_key, layers.by_dimension(layout, output[:, layout.reals :])
        )
        share = self._blend_weights(count)
        reals = self._restored(
            share * output[:, : layout.reals] + (1 - share) * linear[:, 0] + added
        )
        observation = jnp.concatenate([reals, classes.astype(reals.dtype)], axis=-1)
        pairs = (state.own.hidden, own.hidden), (state.observation, observation), (action,)
        outcomes = self._outcomes(*(to_members(jnp.stack(x, axis=1), members) for x in pairs))
        outcome = self._outcome(from_members(outcomes, count)[:, 0]).sample(ending_key)
        spread = (change - other_change) * self.observations.scale * self.changes.inverse
        predicted = ~layout.is_given[: layout.reals]
        squares = spread**2 @ (predicted / max(predicted.sum(), 1))
        state = RecurrentState(own, other, observation, actions[:, 1:], outputs, inputs[:, 1:])
        info = {"disagreement": jnp.sqrt(squares / 2 + 1e-12)}
        return state, Prediction(observation, *outcome, info)

    def adapted(self, statistics: Statistics) -> Self:
        return dataclasses.replace(
            self,
            observations=self.observations.following(statistics.observations),
            changes=self.changes.following(statistics.changes),
            actions=self.actions.following(statistics.actions),
            rewards=self.rewards.following(statistics.rewards),
        )

    def _run(self, history: History, actions: Flat, following: Flat) -> tuple[Array, Array, Flat]:
        """A free run, which reads only what is given in `following`. All is [members, batch].

        Gives the hidden states and the observations, with those at the start and no NaN, and
        between them what the states output after each step.
        """
        history, steps = self._completed(history), actions.shape[2]
        seen = forward_filled(jnp.concatenate([history.observations[:, :, -1:], following], axis=2))
        taken = jnp.concatenate([self._delayed(history.actions), self._action_features(actions)], 2)
        delayed = [taken[:, :, lag : lag + steps] for lag in range(self.settings.delays - 1)]
        drive = jnp.concatenate([*delayed, self._inputs(seen[:, :, :-1], actions)], axis=-1)
        first, offset = self._encoded(history)
        hidden = self.core.run(first, drive)
        output, reals = self.core.output(hidden[:, :, 1:]), self.layouts.observation.reals
        return hidden, output.at[..., :reals].add(self.disturbance.decayed(offset, steps)), seen

    def _both(
        self, history: History, actions: Flat, given: Flat
    ) -> tuple[Array, Array, Flat, Reals]:
        """Every member on every row: as `_run`, and then the linear members' readings."""
        hidden, output, seen = self._run(
            *_stacked(self.settings.members, (history, actions, given))
        )
        history = self._completed(history)
        rows = jnp.concatenate([history.observations, seen[0, :, 1:-1]], axis=1)
        inputs = self._inputs(rows, jnp.concatenate([history.actions, actions], axis=1))
        if not self.settings.linear:
            return hidden, output, seen, output[..., : self.layouts.observation.reals]
        run = jax.vmap(ARX.run, (0, None, None))
        return hidden, output, seen, run(self.linear, self._outputs(history.observations), inputs)

    def _completed(self, history: History) -> History:
        classes = len(self.layouts.observation.classes)
        return history.completed(jnp.pad(self.observations.mean, (0, classes)))

    def _blend_weights(self, rows: int) -> Reals:
        is_linear = np.arange(rows)[:, None] % self.settings.members < self.linear_members
        return jnp.where(is_linear & (self.fit.linear_error < USABLE), 0, self.fit.blend_weight)

    def _encoded(self, history: History) -> Latent:
        history = History(
            history.observations[:, :, -ENCODED_ROWS:], history.actions[:, :, 1 - ENCODED_ROWS :]
        )
        layout, seen = self.layouts.observation, history.observations
        unread = np.isin(layers.feature_dimensions(layout), layout.setpoints)
        features = layers.features(layout, seen, self.observations) * ~unread
        # The latest change too, on its own scale: between raw rows a velocity is hard to see.
        latest = seen[:, :, -2:, : layout.reals]
        change = (
            jnp.clip(self.changes(latest[:, :, -1] - latest[:, :, 0]), -20, 20)
            * ~unread[: layout.reals]
        )
        parts = (jax.lax.collapse(x, 2) for x in (features, self._action_features(history.actions)))
        hidden = self.core.encode(jnp.concatenate([*parts, change], axis=-1))
        innovation = (features[:, :, -1] - self.core.output(hidden))[..., : layout.reals]
        return Latent(hidden, self.disturbance.initial(innovation))

    def _outcomes(self, hidden: Array, seen: Flat, actions: Flat) -> Float[Array, "*batch 2"]:
        """From both sides of each step, with the given dimensions as they were before it."""
        layout, hidden = self.layouts.observation, jax.lax.stop_gradient(hidden)
        before = seen[:, :, :-1]
        after = jnp.where(layout.is_given, before, seen[:, :, 1:])
        sides = (layers.features(layout, x, self.observations) for x in (before, after))
        change = jnp.clip(self.changes((after - before)[..., : layout.reals]), -20, 20)
        inputs = hidden[:, :, :-1], hidden[:, :, 1:], *sides, change, self._action_features(actions)
        return self.outcome(jnp.concatenate(inputs, axis=-1))

    def _outcome(self, outputs: Float[Array, "*batch 2"]) -> Outcome:
        return Outcome.of(outputs, self.rewards, bias=-4)

    def _outputs(self, observation: Flat) -> Reals:
        layout = self.layouts.observation
        return jnp.where(
            layout.is_given[: layout.reals], 0, self.observations(observation[..., : layout.reals])
        )

    def _inputs(self, observation: Flat, action: Flat) -> Float[Array, "*batch inputs"]:
        """What acts on the plant: the action, and the given dimensions."""
        layout = self.layouts.observation
        read = np.isin(
            layers.feature_dimensions(layout), list({*layout.given} - {*layout.setpoints})
        )
        given = jnp.where(read, layers.features(layout, observation, self.observations), 0)
        return jnp.concatenate([self._action_features(action), given], axis=-1)

    def _action_features(self, actions: Flat) -> Float[Array, "*batch features"]:
        return layers.features(self.layouts.action, actions, self.actions)

    def _delayed(self, actions: Flat) -> Float[Array, "*batch delays-1 features"]:
        """The actions that are still on their way. Before the history, its first one stood."""
        features, count = self._action_features(actions), actions.shape[-2]
        if not count:
            return jnp.zeros((*features.shape[:-2], self.settings.delays - 1, features.shape[-1]))
        return features[..., np.arange(count + 1 - self.settings.delays, count).clip(0), :]

    def _restored(self, reals: Reals) -> Reals:
        layout = self.layouts.observation
        return jnp.clip(self.observations.restore(reals), *parameter([layout.low, layout.high]))


def _regressors(steps: int, model: RecurrentModel, table: Table, rows: Array) -> Regressors:
    return model.regressors(table.batch(rows, model.settings.history, steps, masked=True))


def _stacked(members: int, tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (members, *x.shape)), tree)
