"""The arithmetic of `SAC`: soft values, and TD targets from real and dreamed steps."""

import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from simple_rl.agents.critics import Critics, blended
from simple_rl.agents.rollout import ClosedLoop, alive, rollout
from simple_rl.agents.scales import Scales
from simple_rl.agents.trust import Trust, trusted_returns
from simple_rl.data.batches import History, Table
from simple_rl.models.simulator import Simulator
from simple_rl.policies.distributions import Noise, Sampling
from simple_rl.policies.policy import Decision
from simple_rl.policies.squashed import SquashedActor
from simple_rl.trainer import devices

MOST_NOVELTY = 5.0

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
    trust: Float[Array, ""]  # In their first steps.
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

    def real(self, table: Table, rows: Rows, steps: int, key: PRNGKeyArray) -> CriticBatch:
        """n-step targets: up to `steps` real rewards, and the value of the state after them."""
        scales, taken = self.scales, jnp.minimum(table.remaining[rows], steps)
        ahead = jnp.arange(steps)
        path = table.shifted(rows[:, None], ahead) if steps > 1 else rows[:, None]
        # With an encoder, to look at each step between would cost more than all the rest.
        if steps > 1 and self.policy.layout.classes and not self.policy.encoder:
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

        def step(dream: Any, action: Array, key: PRNGKeyArray) -> Any:
            action = _guarded(action) if policy.layout.reals else jax.lax.stop_gradient(action)
            return world.step(dream, action, key)

        history = devices.spread(starts.history.latest(policy.frames))
        start = ClosedLoop(world.at(starts.rows, starts.history), policy.begin(history))
        during, after = (jax.tree.map(operator.itemgetter(at), noise) for at in (slice(-1), -1))
        end, steps = rollout(policy, step, start, during, jax.random.split(key, horizon))
        last = policy.act(end.carry, end.state.observation, after)[1]
        decisions = jax.tree.map(lambda xs, x: jnp.concatenate([*xs, x]), steps.decisions, last)
        taken, values = (x.reshape(horizon + 1, -1) for x in self.of(decisions))

        _, rewards, terminated, info = steps.predictions
        disagreement = jax.lax.stop_gradient(info.get("disagreement", jnp.zeros_like(rewards)))
        novelty = trust.novelty(disagreement)
        rewards = self.scales.reward * rewards + curiosity * jnp.clip(novelty - 1, 0, MOST_NOVELTY)
        trusts, discounts = trust.of(novelty), self.scales.discount * ~terminated
        targets, value = trusted_returns(rewards, discounts, trusts, taken, values)

        # A step's weight is the trust in all the steps up to it.
        weights = jnp.cumprod(trusts * alive(terminated), axis=0).ravel()
        dreamed = decisions.details.history, decisions.action
        histories, actions = jax.tree.map(lambda x: x[: len(weights)], dreamed)
        return Expansion(
            value,
            entropies=steps.decisions.details.entropies[0],
            trust=trusts[0].mean(),
            batch=CriticBatch(*self._seen(histories), actions, targets.ravel(), weights),
            ends=Starts(last.details.history, end.state.row),
            whole_trust=(trusts * ~terminated).prod(0),
        )

    def evaluated(
        self,
        world: Simulator,
        trust: Trust,
        rows: Rows,
        counts: Bool[Array, " batch"],
        key: PRNGKeyArray,
    ) -> Trust:
        """Sets the model's and the critics' estimates for these real steps beside what came."""
        table, frames = world.buffer.table, self.policy.frames
        history, action = table.history(rows, frames), table.actions[rows]
        greedy = Noise.none(self.policy.layout, len(rows))

        def td_target(observation: Any, reward: Values, terminated: Array) -> Values:
            decision = self.policy.decide(history.then(action, observation), greedy)
            later = self.scales.discount * self.critics.of(decision)[1].mean(0)
            return self.scales.reward * reward + jnp.where(terminated, 0, later)

        def sampled(key: PRNGKeyArray) -> tuple[Values, Values]:
            *step, info = world.step(world.at(rows), action, key)[1]
            return td_target(*step), info.get("disagreement", jnp.zeros(len(rows)))

        model, disagreement = jax.lax.map(sampled, jax.random.split(key))
        return trust.measured(
            real=td_target(table.observed(rows + 1), table.rewards[rows], table.terminated[rows]),
            model=model,
            critic=self.critics(self.policy.inputs(history), action).mean(0),
            disagreement=disagreement[0],
            counts=counts,
        )

    def _seen(self, history: History) -> tuple[Float[Array, "batch numbers"], History | None]:
        return self.policy.numbers(history), self.policy.shown(history)


@jax.custom_vjp
def _guarded(action: Float[Array, "batch action"]) -> Float[Array, "batch action"]:
    """A known reward may have no slope somewhere, as a distance has none at zero."""
    return action


_guarded.defvjp(
    lambda action: (action, None), lambda _, slope: (jnp.where(jnp.isfinite(slope), slope, 0),)
)
