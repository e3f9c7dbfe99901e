"""One member of `NARX`: a one-step predictor in innovation form (Ljung, 1999, chapter 4).

    prediction[t+1] = y[t] + ARX(lags of y and u) + MLP(the same, x[t])
    x[t+1] = x[t] + g (tanh(MLP(...)) - x[t])       a hidden state, with a gate 0 < g < 1
    y[t+1] = prediction[t+1] + K innovation[t+1]    the filtered reading, which later steps read

The lags end after a few rows. What is slower, such as the heat in a wall, shows in exponential
moving averages of y and u, which are regressors too.

The gain `K` is near 0 where the innovations are a sensor's noise, and near 1 where they are
disturbances that last. With no innovations it runs free.
"""

from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from simple_rl.data.batches import History
from simple_rl.nets.lags import LaggedFeatures
from simple_rl.nets.layers import MLP, Generator, Linear, clipped_gradient, parameter
from simple_rl.nets.state_space import LOGIT_SCALE
from simple_rl.trainer.tasks import Frozen

FASTEST, SLOWEST = 0.5, 0.005  # The shares of the way that untrained states move in a step.
# Factors on the MLP's inputs. Leaning on its state, and not on the lags, it overfits less.
LAG_SCALE, STATE_SCALE = 0.2, 3.0
STATE_REACH = 2.0
LAGS = 20  # The most rows that are read one by one.
AVERAGES = np.array([32, 128], np.float32)  # Their time constants, in rows.
REACH = 50  # In standard deviations. A run that diverges goes no further.
STEEPEST = 100.0  # Nor does its gradient, for a typical change.
LEAST_NOISE = 0.02  # In typical changes.

Observation = Float[Array, "batch size"]
Action = Float[Array, "batch action"]


class LeastSquares(Frozen):
    """What was found in closed form: see `models.identification`."""

    arx: Linear
    noise: Float[Array, " dynamic"]  # The deviation of its residuals, in typical changes.
    feedback: Float[Array, ""]  # 1 if the actions answer to the readings. Otherwise `K` is 0.
    rich: Float[Array, ""]  # 1 if the actions moved often enough to learn more than the ARX model.
    slow: Float[Array, ""]  # 1 if the moving averages are of use. Otherwise they read as 0.


class PredictorState(NamedTuple):
    readings: Float[Array, "batch lags dynamic"]  # Filtered.
    actions: Float[Array, "batch lags-1 action"]
    averages: Float[Array, "batch averages dynamic+action"]  # Of the rows before the latest.
    has_acted: Bool[Array, " batch"]  # If not, the next action is taken to have stood all along.
    hidden: Float[Array, "batch state"]
    observation: Observation


class Predictor(eqx.Module):
    fit: LeastSquares
    linear: Linear
    body: MLP
    head: Linear  # To the change, and to the state's targets and gates.
    encoder: Linear  # From a history to the first state.
    direct: Linear  # From the levels and the state to its targets.
    rates: Float[Array, " state"]  # Logits and logarithms, over LOGIT_SCALE.
    gain: Float[Array, " dynamic"]
    noise: Float[Array, " dynamic"]
    filters: bool = eqx.field(static=True)  # If not, `K` is 1.

    @classmethod
    def create(
        cls,
        generator: Generator,
        features: LaggedFeatures,
        history: int,
        state: int,
        widths: list[int],
        filters: bool,
    ) -> Self:
        seen, actions = features.layouts.observation, features.layouts.action.reals
        outputs = len(seen.dynamic)
        levels = outputs + sum(seen.classes) + actions
        lags, averages = min(history, LAGS), len(_time_constants(history))
        inputs = levels + features.past_size(lags, lags) + averages * (outputs + actions)
        shares, zeros = np.geomspace(FASTEST, SLOWEST, state), parameter(np.zeros(outputs))
        arx = Linear.create(generator, inputs, outputs, 0.0)
        return cls(
            fit=LeastSquares(arx, zeros + 1, parameter(1), parameter(0), parameter(0)),
            linear=Linear.create(generator, inputs + state, outputs, 0.0),
            body=MLP.create(generator, [inputs + state, *widths], jax.nn.silu),
            head=Linear.create(generator, widths[-1], outputs + 2 * state, 0.03),
            encoder=Linear.create(generator, inputs, state, 0.1),
            direct=Linear.create(generator, levels + state, state, 0.5),
            rates=parameter(np.log(shares / (1 - shares)) / LOGIT_SCALE),
            gain=zeros,
            noise=zeros,
            filters=filters,
        )

    @property
    def deviation(self) -> Float[Array, " dynamic"]:
        """Of the innovations, in typical changes."""
        return self.fit.noise * jnp.exp(LOGIT_SCALE * self.noise) + LEAST_NOISE

    def predicted(
        self, features: LaggedFeatures, state: PredictorState, action: Action
    ) -> PredictorState:
        """After the action, and before its innovation. What is not predicted stays as it was."""
        layout, size = features.layouts.observation, len(self.gain)
        actions = actions_until(state, action)
        levels, past = regressors(features, state, actions, self.fit.slow)
        inputs = jnp.concatenate([levels, past], axis=-1)
        hidden = jnp.where(state.has_acted[:, None], state.hidden, self.encoded(inputs))
        scaled = STATE_SCALE * hidden
        outputs = self.head(self.body(jnp.concatenate([levels, LAG_SCALE * past, scaled], axis=-1)))
        change, target, gate = jnp.split(outputs, [size, size + len(self.rates)], axis=-1)
        change += self.linear(jnp.concatenate([inputs, scaled], axis=-1))
        change = clipped_gradient(self.fit.arx(inputs) + self.fit.rich * change, STEEPEST)
        target += self.direct(jnp.concatenate([levels, hidden], axis=-1))
        target = STATE_REACH * jnp.tanh(target / STATE_REACH)
        hidden += jax.nn.sigmoid(gate + LOGIT_SCALE * self.rates) * (target - hidden)

        usual = features.observations.of_part(layout.dynamic)
        reach = jnp.where(usual.scale * features.causal > 0, REACH * usual.scale, jnp.inf)
        change = features.changes.restore(change) * ~layout.is_given[layout.dynamic]
        latest = (state.readings[:, -1] + change).clip(usual.mean - reach, usual.mean + reach)
        readings = jnp.concatenate([state.readings[:, 1:], latest[:, None]], axis=1)
        observation = layout.with_dynamic(state.observation, latest)
        row, averages = _latest_and_averages(state, actions)
        averages += (row - averages) / AVERAGES[: averages.shape[1], None]
        acted = state.has_acted | True
        return PredictorState(readings, actions[:, 1:], averages, acted, hidden, observation)

    def corrected(
        self, features: LaggedFeatures, state: PredictorState, innovation: Observation
    ) -> PredictorState:
        layout = features.layouts.observation
        gain = self.fit.feedback * jax.nn.sigmoid(LOGIT_SCALE * self.gain) if self.filters else 1.0
        gain = jnp.where(layout.is_given[layout.dynamic], 1, gain)
        latest = state.readings[:, -1] + gain * innovation[:, layout.dynamic]
        return with_latest(state, latest)._replace(observation=state.observation + innovation)

    def encoded(self, inputs: Float[Array, "batch inputs"]) -> Float[Array, "batch state"]:
        return jnp.tanh(self.encoder(inputs))

    def begin(self, features: LaggedFeatures, history: History) -> PredictorState:
        state = first_state(features, history, len(self.rates))
        actions = jnp.concatenate([state.actions, state.actions[:, -1:]], axis=1)
        inputs = jnp.concatenate(regressors(features, state, actions, self.fit.slow), axis=-1)
        return state._replace(hidden=self.encoded(inputs))

    def run(
        self,
        features: LaggedFeatures,
        history: History,
        actions: Float[Array, "batch steps action"],
        following: Float[Array, "batch steps size"],
    ) -> tuple[Float[Array, "batch steps size"], Float[Array, "batch steps size"]]:
        """The observation after each step, and its innovation. A NaN is predicted, and has none."""

        def step(state: PredictorState, each: tuple[Array, Array]) -> tuple[PredictorState, Array]:
            state, known = self.predicted(features, state, each[0]), ~jnp.isnan(each[1])
            innovation = known * (jnp.nan_to_num(each[1]) - state.observation)
            state = self.corrected(features, state, innovation)
            return state, jnp.stack([state.observation, innovation])

        steps = actions.swapaxes(0, 1), following.swapaxes(0, 1)
        seen, innovations = jnp.moveaxis(
            jax.lax.scan(step, self.begin(features, history), steps)[1], 0, 2
        )
        return seen, innovations


def first_state(features: LaggedFeatures, history: History, state: int = 0) -> PredictorState:
    """Of a history in which NaN is unknown. Each average is of the known values alone."""
    layout, (batch, rows) = features.layouts.observation, history.observations.shape[:2]
    usual = jnp.pad(features.observations.mean, (0, len(layout.classes)))
    seen, actions = history.latest(min(rows, LAGS)).completed(usual)
    readings, has_acted = seen[..., layout.dynamic], ~jnp.isnan(history.actions[:, -1, 0])
    past = jnp.concatenate([history.observations[:, :-1, layout.dynamic], history.actions], axis=-1)
    latest = jnp.concatenate([readings[:, -1:], actions[:, -1:]], axis=-1)
    weights = (1 - 1 / _time_constants(rows)[:, None]) ** jnp.arange(rows - 2.0, -1, -1)
    sums, counts = weights @ jnp.nan_to_num(past - latest), weights @ (1.0 - jnp.isnan(past))
    averages, hidden = latest + sums / (counts + 1e-6), jnp.zeros((batch, state))
    return PredictorState(readings, actions, averages, has_acted, hidden, seen[:, -1])


def with_latest(state: PredictorState, readings: Float[Array, "batch dynamic"]) -> PredictorState:
    return state._replace(readings=jnp.concatenate([state.readings[:, :-1], readings[:, None]], 1))


def actions_until(state: PredictorState, action: Action) -> Float[Array, "batch lags action"]:
    past = jnp.where(state.has_acted[:, None, None], state.actions, action[:, None])
    return jnp.concatenate([past, action[:, None]], axis=1)


def regressors(
    features: LaggedFeatures,
    state: PredictorState,
    actions: Float[Array, "batch lags action"],
    slow: Float[Array, ""] | float,
) -> tuple[Float[Array, "batch levels"], Float[Array, "batch past"]]:
    """The latest readings and action; and then the past of each, with the averages last."""
    layout = features.layouts.observation
    usual = features.observations.of_part(layout.dynamic)
    readings = usual(state.readings[:, -1]) * features.causal
    classes = features.levels(state.observation)[:, layout.reals :]
    levels = readings, classes, features.actions(actions[:, -1])
    row, averages = _latest_and_averages(state, actions)
    inverse = slow * jnp.concatenate([usual.inverse * features.causal, features.actions.inverse])
    drifts = jax.lax.collapse((row - averages) * inverse, 1)
    past = features.trends(state.readings), features.moves(actions), drifts
    return jnp.concatenate(levels, axis=-1), jnp.concatenate(past, axis=-1)


def _latest_and_averages(
    state: PredictorState, actions: Float[Array, "batch lags action"]
) -> tuple[Array, Array]:
    row = jnp.concatenate([state.readings[:, -1:], actions[:, -1:]], axis=-1)
    return row, jnp.where(state.has_acted[:, None, None], state.averages, row)


def _time_constants(history: int) -> Float[np.ndarray, " averages"]:
    """Of the averages that so many rows can begin."""
    return AVERAGES[: np.searchsorted(AVERAGES, history / 2, "right")]
