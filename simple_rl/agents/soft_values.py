"""The arithmetic of `SAC`: soft values, and TD targets from real and dreamed steps."""

import operator
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from simple_rl.agents.critics import Critics, blended
from simple_rl.agents.rollout import ClosedLoop, alive, rollout
from simple_rl.agents.scales import Scales
from simple_rl.agents.trust import Trust, trusted_returns
from simple_rl.data.batches import History, Table
from simple_rl.models.model import Prediction
from simple_rl.models.simulator import Simulator
from simple_rl.policies.distributions import Noise, Sampling
from simple_rl.policies.policy import Decision
from simple_rl.policies.squashed import SquashedActor
from simple_rl.trainer import devices

MOST_NOVELTY = 5.0
MOST_UNROLLED = 4  # Steps of a dream. A loop is slower, and keeps the second core waiting.
DRAWS = 4  # Of the model, whose mean is its forecast of a step.

Rows = Int[Array, " batch"]
Values = Float[Array, " batch"]


class CriticBatch(NamedTuple):
    """What the critics regress on."""

    numbers: Float[Array, "batch numbers"]
    frames: History | None
    actions: Float[Array, "batch action"]
    targets: Values
    weights: Values


class Starts(NamedTuple):
    """Where dreams begin: a history, and the real row beside it."""

    history: History
    rows: Rows


class Expansion(NamedTuple):
    """What a batch of dreams gave."""

    values: Values  # Of the states that they began from.
    entropies: Float[Array, "batch 2"]  # Of the policy there.
    batch: CriticBatch
    ends: Starts
    whole_trust: Values  # In each whole dream, and 0 for one that terminated.


@dataclass(frozen=True)
class SoftValues:
    """Built inside a compiled function. Values are in the units of the scaled rewards."""

    policy: SquashedActor
    critics: Critics
    scales: Scales
    temperatures: Float[Array, " 2"]  # Of the continuous dimensions, and of the discrete ones.
    wanted_entropies: Float[Array, " 2"]

    def act(self, history: History, key: PRNGKeyArray) -> Decision:
        history = devices.spread(history.latest(self.policy.frames))
        noise = Noise.draw(self.policy.layout, key, len(history.actions), Sampling())
        return self.policy.decide(history, noise)

    def of(self, decision: Decision) -> tuple[Values, Values]:
        """The value of the action that was drawn, and of the state.

        Entropy pays only above the wanted one, or it would be a reward or a cost of staying alive.
        """
        taken, mean = (blended(x, self.scales.pessimism) for x in self.critics.of(decision))
        bonus = (decision.details.entropies - self.wanted_entropies) @ self.temperatures
        return taken, mean + bonus

    def real(
        self, table: Table, rows: Rows, steps: Int[Array, ""], most: int, key: PRNGKeyArray
    ) -> CriticBatch:
        """n-step targets: up to `steps` real rewards, and the value of the state after them."""
        scales, taken = self.scales, jnp.minimum(table.remaining[rows], steps)
        ahead = jnp.arange(most)
        path = table.shifted(rows[:, None], ahead) if most > 1 else rows[:, None]
        # With an encoder, to look at each step between would cost more than all the rest.
        if most > 1 and self.policy.layout.classes and not self.policy.encoder:
            taken = jnp.minimum(taken, self._on_policy_steps(table, path))
        last = jnp.take_along_axis(path, taken[:, None] - 1, axis=1)[:, 0]
        rewards = jnp.where(ahead < taken[:, None], table.rewards[path], 0)
        _, later = self.of(self.act(table.history(last + 1, self.policy.frames), key))
        later = jnp.where(table.terminated[last], 0, scales.discount**taken * later)
        targets = scales.reward * rewards @ scales.discount**ahead + later
        seen = self._seen(table.history(rows, self.policy.frames))
        return CriticBatch(*seen, table.actions[rows], targets, jnp.ones(len(rows)))

    def _on_policy_steps(self, table: Table, path: Int[Array, "batch steps"]) -> Rows:
        """As in Watkins's Q(lambda), a target stops before a discrete action that is not greedy."""
        later, layout = path[:, 1:].ravel(), self.policy.layout
        history = devices.spread(table.history(later, self.policy.frames))
        greedy = self.policy.decide(history, Noise.none(layout, len(later))).action
        same = (greedy == table.actions[later])[:, layout.reals :].all(-1).reshape(len(path), -1)
        return 1 + jnp.cumprod(same, axis=1).sum(1)

    def expanded(
        self,
        world: Simulator,
        trust: Trust,
        starts: Starts,
        noise: Noise,
        curiosity: Float[Array, ""],
        key: PRNGKeyArray,
    ) -> Expansion:
        """Model-based value expansion, which can be differentiated. `noise` has one step more than
        the dreams, for the action in their last state.
        """
        policy, horizon = self.policy, len(noise.normal) - 1

        def gated(x: Array) -> Array:
            """Through a model with no derivative, the actor follows the critics' slope alone."""
            if self._follows_slopes:
                return _gated(x, trust.differentiable)
            return jax.lax.stop_gradient(x)

        history = devices.spread(starts.history.latest(policy.frames))
        start = ClosedLoop(world.at(starts.rows, starts.history), policy.begin(history))
        during, after = (jax.tree.map(operator.itemgetter(at), noise) for at in (slice(-1), -1))
        keys = jax.random.split(key, horizon)
        unroll = horizon <= MOST_UNROLLED
        end, steps = rollout(policy, world.step, start, during, keys, unroll=unroll, gate=gated)
        last = policy.act(end.carry, end.state.observation, after)[1]
        decisions = jax.tree.map(lambda xs, x: jnp.concatenate([*xs, x]), steps.decisions, last)
        taken, values = (x.reshape(horizon + 1, -1) for x in self.of(decisions))

        _, rewards, terminated, info = steps.predictions
        disagreement = jax.lax.stop_gradient(info.get("disagreement", jnp.zeros_like(rewards)))
        novelty = trust.novelty(disagreement)
        rewards = self.scales.reward * rewards + curiosity * jnp.clip(novelty - 1, 0, MOST_NOVELTY)
        discounts = self.scales.discount * ~terminated
        targets, value = trusted_returns(rewards, discounts, trust.value, gated(taken), values)

        # A step's weight is the trust in all the steps up to it.
        weights = jnp.cumprod(trust.value * alive(terminated), axis=0).ravel()
        dreamed = decisions.details.history, decisions.action
        histories, actions = jax.tree.map(lambda x: x[: len(weights)], dreamed)
        return Expansion(
            value,
            entropies=steps.decisions.details.entropies[0],
            batch=CriticBatch(*self._seen(histories), actions, targets.ravel(), weights),
            ends=Starts(last.details.history, end.state.row),
            whole_trust=(trust.value * ~terminated).prod(0),
        )

    def evaluated(self, world: Simulator, trust: Trust, rows: Rows, key: PRNGKeyArray) -> Trust:
        """Sets the model's forecasts for these real steps, and the baselines', beside what came."""
        table, layout = world.buffer.table, self.policy.layout
        history, action = table.history(rows, self.policy.frames), table.actions[rows]
        shuffled = jax.random.permutation(key, action)

        def td_target(step: Prediction, history: History, action: Array) -> Values:
            then = history.then(action, step.observation)
            later = self.critics.of(self.policy.decide(then, Noise.none(layout, len(rows))))[1]
            later = jnp.where(step.terminated, 0, self.scales.discount * later.mean(0))
            return self.scales.reward * step.reward + later

        def drawn(draw: Int[Array, ""]) -> tuple[Values, Values]:
            """Rolled, so that each draw of a step is by another member."""
            tried = jnp.where(draw < DRAWS, action, shuffled)
            turn = draw % DRAWS
            at, past, tried = jax.tree.map(lambda x: jnp.roll(x, turn, 0), (rows, history, tried))
            step = world.step(world.at(at), tried, jax.random.fold_in(key, turn))[1]
            disagreement = step.info.get("disagreement", jnp.zeros(len(rows)))
            return jnp.roll(td_target(step, past, tried), -turn), disagreement

        forecasts, disagreement = jax.lax.map(drawn, jnp.arange(2 * DRAWS))
        model, blind = forecasts.reshape(2, DRAWS, -1).mean(1)
        came = Prediction(table.observed(rows + 1), table.rewards[rows], table.terminated[rows], {})
        same = Prediction(history.observation, *jax.tree.map(jnp.zeros_like, came[1:]))
        steps = jax.tree.map(lambda *x: jnp.stack(x), came, same)
        real, still = jax.lax.map(lambda step: td_target(step, history, action), steps)
        moved = jnp.where(jnp.arange(layout.size) < layout.reals, shuffled, action)
        slopes = self._follows_slopes and _is_differentiable(world, rows, action, moved, key)
        return trust.measured(
            real, model, jnp.stack([still, blind]), disagreement[0], jnp.asarray(slopes)
        )

    @property
    def _follows_slopes(self) -> bool:
        """Neither a discrete action nor a frame of whole numbers has a derivative."""
        return bool(self.policy.layout.reals) and not self.policy.encoder

    def _seen(self, history: History) -> tuple[Float[Array, "batch numbers"], History | None]:
        return self.policy.numbers(history), self.policy.shown(history)


def _is_differentiable(
    world: Simulator, rows: Rows, action: Array, other: Array, key: PRNGKeyArray
) -> Bool[Array, ""]:
    """Whether every dimension that a continuous action moves has a derivative somewhere."""

    def following(action: Array) -> Array:
        return jnp.asarray(world.step(world.at(rows), action, key)[1].observation)

    seen, pull_back = jax.vjp(following, action)
    # A Jacobian-vector product by two reverse passes, since a custom gradient has no forward mode.
    slopes = jax.grad(lambda x: (pull_back(x)[0] * (other - action)).sum())(jnp.zeros_like(seen))
    return jnp.all((slopes != 0).any(0) | (following(other) == seen).all(0))


@jax.custom_vjp
def _gated(x: Array, is_open: Bool[Array, ""]) -> Array:
    """The identity, whose gradient passes only if it `is_open`, and only where it is finite: a
    known reward may have no slope somewhere, as a distance has none at zero.
    """
    return x


_gated.defvjp(
    lambda x, is_open: (x, is_open),
    lambda is_open, slope: (jnp.where(is_open & jnp.isfinite(slope), slope, 0), None),
)
