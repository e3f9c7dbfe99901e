"""An ensemble of state-space models, for plants with lags, dead time and noisy sensors.

An encoder infers a hidden state from the past. Each step moves that state part of the way toward a
bounded target, so no free run can diverge. A reading is what the state shows, plus a disturbance
that drifts and is real, plus noise that is only the sensor's.

A network can learn a short log by heart, and be far out on the next one. So each member also has a
linear model, and the two are blended by what held-out rows say of them.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from simple_rl.config.ranges import Count, Depth, Size, Weight, Width
from simple_rl.data.batches import Batch, History
from simple_rl.data.replay import Statistics
from simple_rl.models.arx import ARX, Windows, cross_validated
from simple_rl.models.model import BAND, Forecast, ModelSettings, Prediction, WorldModel
from simple_rl.nets import layers
from simple_rl.nets.layers import Normalizer, parameter
from simple_rl.nets.state_space import (
    NoiseModel,
    ResidualMLP,
    StateSpace,
    to_members,
    from_members,
    median,
)
from simple_rl.spaces.layouts import Layouts
from simple_rl.trainer.tasks import Frozen, Terms, Weighted

ENCODED_ROWS = 10  # With more, the encoder would recognise where in a short log it is.
OUTCOME_STEPS = 8  # Of a window, from which reward and termination are learned.
USABLE = 0.25  # The most that a linear model may err, in standard deviations, to be dreamed by.
QUARTILE = 0.6745  # Of a standard normal.
OUTLIER = 4.0  # In standard deviations. A larger error pulls no harder.

Flat = Float[Array, "*batch size"]
Reals = Float[Array, "*batch reals"]


@dataclass(frozen=True)
class Recurrent(ModelSettings):
    masks_readings = True
    members: Depth = 5
    state: Width = 8
    width: Width = 32
    history: Depth = 20
    steps: Size = 80  # Of the free run that it is trained on.
    delays: Depth = 4  # The latest actions that act directly. A longer dead time takes states.
    linear: bool = True  # Whether it may fall back on a linear model.
    noise: Weight = 1.0  # The share of the disturbance and the sensors' noise that dreams sample.
    held_out_members: Count = 0  # So many of the members never train a policy, and so can judge it.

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

    linear_error: Float[Array, " reals"]  # For these two, see `linear.cross_validated`.
    generalization_gap: Float[Array, " reals"]
    belief: Float[Array, " reals"]  # The networks' share in the blend.
    widening: Float[Array, " reals"]  # On the noise that training showed, to fit held-out errors.


class Belief(NamedTuple):
    """One member's, of each row."""

    hidden: Float[Array, "batch state"]
    offset: Reals  # The disturbance, normalised.


class State(NamedTuple):
    own: Belief
    next_members: Belief  # Only for the disagreement. It costs nothing where that is not used.
    observation: Flat
    actions: Float[Array, "batch delays-1 features"]
    outputs: Float[Array, "batch history reals"]  # The linear model's past.
    inputs: Float[Array, "batch history-1 inputs"]


class RecurrentModel(WorldModel):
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
    sceptics: int = eqx.field(static=True, default=0)  # See `pupils`.

    def loss(self, batch: Batch, keys: PRNGKeyArray) -> Terms:
        layout, count = self.layouts.observation, len(batch.mask)
        batch = jax.tree.map(lambda x: to_members(x, self.settings.members), batch)
        hidden, shown, seen = self._run(batch.history, batch.actions, batch.observations)
        reals, known = layout.reals, ~jnp.isnan(batch.observations) & ~layout.is_given
        following = seen[:, :, 1:]
        errors = self.observations(following[..., :reals]) - shown[..., :reals]
        deviation = jnp.sqrt(self.disturbance.variances(errors.shape[2]))[:, None]
        # Weighted by its own deviation (beta-NLL), so that distant steps count too.
        nll = optax.huber_loss(errors / deviation, delta=OUTLIER) + jnp.log(deviation)
        nll *= jax.lax.stop_gradient(deviation)
        logits = layers.by_entry(layout, shown[..., reals:])
        class_loss = -layers.log_likelihood(logits, following[..., reals:])

        near, first = slice(OUTCOME_STEPS), slice(OUTCOME_STEPS + 1)
        reward, ending = self._outcomes(
            hidden[:, :, first], seen[:, :, first], batch.actions[:, :, near]
        )
        reward_loss = (self.rewards(batch.rewards[:, :, near, None])[..., 0] - reward) ** 2
        ending_loss = optax.sigmoid_binary_cross_entropy(ending, batch.terminated[:, :, near])

        def mean(values: Array, weights: Array) -> Array:
            axes = tuple(range(2, values.ndim))
            return from_members((values * weights).sum(axes) / jnp.maximum(weights.sum(axes), 1), count)

        weights = known & batch.mask[..., None]
        terms = {
            "observation_loss": mean(jnp.concatenate([nll, class_loss], axis=-1), weights),
            "error": mean(jnp.concatenate([errors**2, class_loss], axis=-1), weights),
            "reward_loss": mean(reward_loss, batch.mask[:, :, near]),
            "termination_loss": mean(ending_loss, batch.mask[:, :, near]),
        }
        terms["loss"] = terms["observation_loss"] + terms["reward_loss"] + terms["termination_loss"]
        steps = from_members(batch.mask.mean(-1), count)
        return {name: Weighted(values, steps) for name, values in terms.items()}

    def free_run(self, history: History, actions: Flat, given: Flat) -> Forecast:
        members, reals, fit = self.settings.members, self.layouts.observation.reals, self.fit
        hidden, shown, seen, linear = self._both(history, actions, given)
        noise = self.disturbance.variances(actions.shape[1]).mean(0) * fit.widening**2
        # The linear members share most rows, so they differ less than they err (the jackknife).
        # By medians, since one that was blind to the log's only move of an action is far out.
        middle = median(linear)
        apart = (members - 1) * (median(jnp.abs(linear - middle)) / QUARTILE) ** 2
        doubt = fit.belief * shown[..., :reals].var(0) + (1 - fit.belief) * apart
        deviation = jnp.sqrt(noise + doubt + 1e-12) * self.observations.scale
        mean = self._blended(shown.mean(0), middle)
        classes = layers.by_entry(self.layouts.observation, mean[..., reals:]).argmax(-1)
        predicted = jnp.concatenate([self._restored(mean[..., :reals]), classes], axis=-1)
        is_given = self.layouts.observation.is_given
        predicted = jnp.where(is_given, seen[0, :, 1:], predicted)
        deviation = jnp.pad(deviation, [(0, 0), (0, 0), (0, classes.shape[-1])]) * ~is_given
        reward, ending = self._outcomes(
            hidden, *_stacked(members, (seen[0].at[:, 1:].set(predicted), actions))
        )
        reward = self.rewards.restore(reward.mean(0)[..., None])[..., 0]
        ended = 1 - jnp.cumprod(jax.nn.sigmoid(-ending), axis=-1).mean(0)
        return Forecast(predicted, deviation, reward, ended)

    def members_runs(self, history: History, actions: Flat, given: Flat) -> tuple[Reals, Reals]:
        """[members, batch, steps, reals]: each member's free run, and its linear model's alone."""
        _, shown, _, linear = self._both(history, actions, given)
        blended = self._blended(shown, linear)[..., : linear.shape[-1]]
        return self._restored(blended), self._restored(linear)

    def among(self, members: range) -> Self:
        """As an ensemble of these members alone."""
        parts = {name: getattr(self, name) for name in ("core", "disturbance", "outcome", "linear")}
        chosen = jax.tree.map(lambda x: x[members.start : members.stop], parts)
        settings = dataclasses.replace(self.settings, members=len(members), held_out_members=0)
        return dataclasses.replace(self, **chosen, settings=settings)

    def pupils(self) -> Self:
        """The members that train a policy. Beyond its log a network levels off, where a plant may
        not. So two of five dream by their linear models alone, where those fit at all.
        """
        count = self.settings.members - self.settings.held_out_members
        sceptics = 2 * count // 5 * self.settings.linear
        return dataclasses.replace(self.among(range(count)), sceptics=sceptics)

    def windows(self, batch: Batch) -> Windows:
        """A batch as the linear model reads it."""
        seen = jnp.concatenate([batch.history.observations, batch.observations], axis=1)
        inputs = self._inputs(
            seen[:, :-1], jnp.concatenate([batch.history.actions, batch.actions], 1)
        )
        following = jnp.where(batch.mask[..., None], self._outputs(batch.observations), jnp.nan)
        return Windows._make([self._outputs(batch.history.observations), inputs, following])

    def with_linear(self, steps: Windows, windows: Windows) -> Self:
        linear, error, generalization_gap = cross_validated(steps, windows, self.settings.members)
        fit = dataclasses.replace(
            self.fit, linear_error=parameter(error), generalization_gap=parameter(generalization_gap)
        )
        return dataclasses.replace(self, linear=linear, fit=fit)

    def calibrated(self, batch: Batch) -> Self:
        """Blended by its errors on this held-out batch, and with noise enough to cover them."""
        _, shown, _, linear = self._both(batch.history, batch.actions, batch.observations)
        truth, fit = self.windows(batch).following, self.fit
        networks, linear = shown[..., : truth.shape[-1]].mean(0), median(linear)
        squares = [
            jnp.nan_to_num(jnp.nanmean((x - truth) ** 2, (0, 1))) + 1e-12
            for x in (networks, linear)
        ]
        # In a poor log, held-out rows flatter the networks: they lie between learned ones.
        # And a few stretches may flatter a linear model, which all the others show to be wrong.
        odds = squares[0] * fit.generalization_gap**4 / jnp.maximum(squares[1], fit.linear_error**2)
        belief = 1 / (1 + jnp.minimum(odds, 1e6) ** 3) if self.settings.linear else fit.belief
        errors = belief * networks + (1 - belief) * linear - truth
        misses = jnp.abs(errors) / jnp.sqrt(self.disturbance.variances(truth.shape[1]).mean(0))
        widening = jnp.nanquantile(jax.lax.collapse(misses, 0, 2), 0.9, axis=0) / BAND
        widening = jnp.maximum(jnp.nan_to_num(widening), belief)
        return dataclasses.replace(
            self, fit=dataclasses.replace(fit, belief=belief, widening=widening)
        )

    def begin(self, history: History) -> State:
        history = _completed(history, self.observations)

        def belief(shift: int) -> Belief:
            ours = jax.tree.map(lambda x: to_members(x, self.settings.members, shift), history)
            hidden, offset = (from_members(x, len(history.actions), shift) for x in self._encoded(ours))
            return Belief(hidden, self._beliefs(len(offset)) * offset)

        past = (
            self._outputs(history.observations),
            self._inputs(history.past.observations, history.actions),
        )
        return State(
            belief(0), belief(1), history.observation, self._delayed(history.actions), *past
        )

    def step(self, state: State, action: Flat, key: PRNGKeyArray) -> tuple[State, Prediction]:
        return self.step_given(state, action, key, lambda observation: observation)

    def step_given(
        self, state: State, action: Flat, key: PRNGKeyArray, given: Callable[[Flat], Flat]
    ) -> tuple[State, Prediction]:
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
        noise *= self.settings.noise * self.fit.widening

        def advanced(belief: Belief, shift: int) -> tuple[Belief, Array, Array, Array]:
            (hidden, offset), x, chance = jax.tree.map(
                lambda x: to_members(x, members, shift), (belief, drive, noise)
            )
            moved = self.core.moved(hidden, self.core.pushes(x))
            drifted, sensor = self.disturbance.step(offset, chance[:, :, 0], chance[:, :, 1])
            before, after = self.core.shown(hidden), self.core.shown(moved)
            change = (
                (after - before)[..., : layout.reals]
                + self.disturbance.faded(offset, 1)[:, :, 0]
                - offset
            )
            found = Belief(moved, drifted), after, drifted + sensor, change
            return jax.tree.map(lambda x: from_members(x, count, shift), found)  # type: ignore[no-any-return]

        own, shown, added, change = advanced(state.own, 0)
        other, _, _, other_change = advanced(state.next_members, 1)
        classes = jax.random.categorical(
            class_key, layers.by_entry(layout, shown[:, layout.reals :])
        )
        share = self._beliefs(count)
        reals = self._restored(
            share * shown[:, : layout.reals] + (1 - share) * linear[:, 0] + added
        )
        observation = given(jnp.concatenate([reals, classes.astype(reals.dtype)], axis=-1))
        pairs = (state.own.hidden, own.hidden), (state.observation, observation), (action,)
        outcomes = self._outcomes(*(to_members(jnp.stack(x, axis=1), members) for x in pairs))
        reward, ending = (from_members(x, count)[:, 0] for x in outcomes)
        apart = (change - other_change) * self.observations.scale * self.changes.inverse
        predicted = ~layout.is_given[: layout.reals]
        squares = apart**2 @ (predicted / max(predicted.sum(), 1))
        return State(own, other, observation, actions[:, 1:], outputs, inputs[:, 1:]), Prediction(
            observation,
            reward=self.rewards.restore(reward[:, None])[:, 0],
            terminated=jax.random.bernoulli(ending_key, jax.nn.sigmoid(ending)),
            info={"disagreement": jnp.sqrt(squares / 2 + 1e-12)},
        )

    def adapted(self, statistics: Statistics) -> Self:
        assert statistics.actions is not None
        return dataclasses.replace(
            self,
            observations=self.observations.following(statistics.observations),
            changes=self.changes.following(statistics.changes),
            actions=self.actions.following(statistics.actions),
            rewards=self.rewards.following(statistics.rewards),
        )

    def _run(self, history: History, actions: Flat, following: Flat) -> tuple[Array, Array, Flat]:
        """A free run, which reads only the given entries of `following`. All is [members, batch].

        Gives the hidden states and the observations, with those at the start and no NaN, and
        between them what the states show after each step.
        """
        history, steps = _completed(history, self.observations), actions.shape[2]
        seen = _filled(jnp.concatenate([history.observations[:, :, -1:], following], axis=2))
        taken = jnp.concatenate([self._delayed(history.actions), self._action_features(actions)], 2)
        delayed = [taken[:, :, lag : lag + steps] for lag in range(self.settings.delays - 1)]
        drive = jnp.concatenate([*delayed, self._inputs(seen[:, :, :-1], actions)], axis=-1)
        first, offset = self._encoded(history)
        hidden = self.core.run(first, drive)
        shown, reals = self.core.shown(hidden[:, :, 1:]), self.layouts.observation.reals
        return hidden, shown.at[..., :reals].add(self.disturbance.faded(offset, steps)), seen

    def _both(
        self, history: History, actions: Flat, given: Flat
    ) -> tuple[Array, Array, Flat, Reals]:
        """Every member on every row: as `_run`, and then the linear members' readings."""
        hidden, shown, seen = self._run(*_stacked(self.settings.members, (history, actions, given)))
        history = _completed(history, self.observations)
        rows = jnp.concatenate([history.observations, seen[0, :, 1:-1]], axis=1)
        inputs = self._inputs(rows, jnp.concatenate([history.actions, actions], axis=1))
        if not self.settings.linear:
            return hidden, shown, seen, shown[..., : self.layouts.observation.reals]
        run = jax.vmap(ARX.run, (0, None, None))
        return hidden, shown, seen, run(self.linear, self._outputs(history.observations), inputs)

    def _beliefs(self, rows: int) -> Reals:
        sceptical = np.arange(rows)[:, None] % self.settings.members < self.sceptics
        return jnp.where(sceptical & (self.fit.linear_error < USABLE), 0, self.fit.belief)

    def _blended(self, shown: Array, linear: Reals) -> Array:
        reals = linear.shape[-1]
        return shown.at[..., :reals].add((1 - self.fit.belief) * (linear - shown[..., :reals]))

    def _encoded(self, history: History) -> Belief:
        history = History(
            history.observations[:, :, -ENCODED_ROWS:], history.actions[:, :, 1 - ENCODED_ROWS :]
        )
        layout, seen = self.layouts.observation, history.observations
        unread = np.isin(layers.feature_entries(layout), layout.setpoints)
        features = layers.features(layout, seen, self.observations) * ~unread
        # The latest change too, on its own scale: between raw rows a velocity is hard to see.
        latest = seen[:, :, -2:, : layout.reals]
        change = (
            jnp.clip(self.changes(latest[:, :, -1] - latest[:, :, 0]), -20, 20)
            * ~unread[: layout.reals]
        )
        parts = (jax.lax.collapse(x, 2) for x in (features, self._action_features(history.actions)))
        hidden = self.core.encoded(jnp.concatenate([*parts, change], axis=-1))
        missed = (features[:, :, -1] - self.core.shown(hidden))[..., : layout.reals]
        return Belief(hidden, self.disturbance.begun(missed))

    def _outcomes(self, hidden: Array, seen: Flat, actions: Flat) -> tuple[Array, Array]:
        """Each step's normalised reward and logit of termination, from both sides of the step."""
        layout, hidden = self.layouts.observation, jax.lax.stop_gradient(hidden)
        features = layers.features(layout, seen, self.observations)
        change = jnp.clip(self.changes(jnp.diff(seen[..., : layout.reals], axis=2)), -20, 20)
        sides = [x[:, :, side] for x in (hidden, features) for side in (slice(-1), slice(1, None))]
        outputs = self.outcome(
            jnp.concatenate([*sides, change, self._action_features(actions)], -1)
        )
        return outputs[..., 0], outputs[..., 1] - 4  # Most steps end nothing.

    def _outputs(self, observation: Flat) -> Reals:
        layout = self.layouts.observation
        return jnp.where(
            layout.is_given[: layout.reals], 0, self.observations(observation[..., : layout.reals])
        )

    def _inputs(self, observation: Flat, action: Flat) -> Float[Array, "*batch inputs"]:
        """What acts on the plant: the action, and the given entries."""
        layout = self.layouts.observation
        read = np.isin(layers.feature_entries(layout), list({*layout.given} - {*layout.setpoints}))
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


def _stacked(members: int, tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (members, *x.shape)), tree)


def _completed(history: History, normalizer: Normalizer) -> History:
    """An unknown value is taken for the nearest known one, as if the plant had stood still."""
    observations, actions = (jnp.flip(_filled(jnp.flip(_filled(x), -2)), -2) for x in history)
    usual = jnp.pad(normalizer.mean, (0, observations.shape[-1] - len(normalizer.mean)))
    return History(jnp.where(jnp.isnan(observations), usual, observations), jnp.nan_to_num(actions))


def _filled(values: Any) -> Any:
    """Along the last axis but one, each NaN takes the number before it."""
    places = jnp.where(jnp.isnan(values), 0, jnp.arange(values.shape[-2])[:, None])
    return jnp.take_along_axis(values, jax.lax.cummax(places, values.ndim - 2), axis=-2)
