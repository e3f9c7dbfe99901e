"""The soft values of states and steps, real and dreamed: the arithmetic of `SAC`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from simple_rl.agents.critics import Critics, blended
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
    """Where dreams begin: a history, and the real row whose given entries it has."""

    history: History
    rows: Rows


class Dreamed(NamedTuple):
    values: Values  # Of the states that the dreams began from.
    trust: Float[Array, ""]  # In their first steps.
    lessons: CriticBatch
    ends: Starts
    belief: Values  # In each whole dream, and 0 for one that terminated.


@dataclass(frozen=True)
class SoftValues:
    """Built inside a compiled function. Values are in the units of the scaled rewards."""

    policy: SquashedActor
    critics: Critics
    scales: Scales
    temperatures: Float[Array, " 2"]  # Of the real entries, and of the discrete ones.
    wanted_entropies: Float[Array, " 2"]

    def act(self, history: History, key: PRNGKeyArray, epsilon: float = 0) -> tuple[Any, Decision]:
        history = devices.spread(history.latest(self.policy.frames))
        noise = Noise.draw(self.policy.layout, key, len(history.actions), Sampling(epsilon=epsilon))
        return self.policy.act(self.policy.begin(history), history.observation, noise)

    def of(self, decision: Decision) -> tuple[Values, Values]:
        """The value of the action that was drawn, and of the state.

        Entropy pays only above the wanted one, or it would be a reward or a cost of staying alive.
        """
        taken, mean = (blended(x, self.scales.pessimism) for x in self.critics.of(decision))
        bonus = (decision.details.entropies - self.wanted_entropies) @ self.temperatures
        return taken, mean + bonus

    def real(self, table: Table, rows: Rows, steps: int, key: PRNGKeyArray) -> CriticBatch:
        """Targets from up to `steps` real rewards, and the value of the state after them."""
        scales, taken = self.scales, jnp.minimum(table.remaining[rows], steps)
        ahead = jnp.arange(steps)
        # With encoder, to look at each step between would cost more than all the rest.
        if steps > 1 and self.policy.layout.classes and not self.policy.encoder:
            taken = jnp.minimum(taken, self._followed(table, rows, steps, key))
        rewards = jnp.where(ahead < taken[:, None], table.rewards[rows[:, None] + ahead], 0)
        _, later = self.of(self.act(table.history(rows + taken, self.policy.frames), key)[1])
        later = jnp.where(table.terminated[rows + taken - 1], 0, scales.discount**taken * later)
        targets = scales.reward * rewards @ scales.discount**ahead + later
        seen = self._seen(table.history(rows, self.policy.frames))
        return CriticBatch(*seen, table.actions[rows], targets, jnp.ones(len(rows)))

    def _followed(self, table: Table, rows: Rows, steps: int, key: PRNGKeyArray) -> Rows:
        """The steps until a class was taken that the policy would not take now. What came after
        that tells of another policy's value.
        """
        later = (rows[:, None] + jnp.arange(1, steps)).ravel()
        reals, history = self.policy.layout.reals, table.history(later, self.policy.frames)
        likeliest = Noise.draw(self.policy.layout, key, len(later), Sampling(temperature=0))
        ours = self.policy.decide(devices.spread(history), likeliest).action
        same = (ours == table.actions[later])[:, reals:].all(-1).reshape(len(rows), -1)
        return 1 + jnp.cumprod(same, axis=1).sum(1)

    def dreamed(
        self,
        world: Simulator,
        trust: Trust,
        starts: Starts,
        first: tuple[Any, Decision],
        horizon: int,
        curiosity: Float[Array, ""],
        key: PRNGKeyArray,
    ) -> Dreamed:
        """Dreams on from the starts and the policy's first acts there. It can be differentiated."""
        count = len(starts.rows)

        def step(now: Any, key: PRNGKeyArray) -> tuple[Any, Any]:
            dream, history, carry, action = now
            step_key, noise_key = jax.random.split(key)
            action = _guarded(action) if self.policy.layout.reals else jax.lax.stop_gradient(action)
            dream, (observation, reward, terminated, info) = world.step(dream, action, step_key)
            noise = Noise.draw(self.policy.layout, noise_key, count, Sampling())
            carry, decision = self.policy.act(carry, observation, noise)
            novelty = trust.novelty(
                jax.lax.stop_gradient(info.get("disagreement", jnp.zeros(count)))
            )
            reward = self.scales.reward * reward + curiosity * jnp.clip(
                novelty - 1, 0, MOST_NOVELTY
            )
            then = dream, history.then(action, observation), carry, decision.action
            return then, (decision, reward, terminated, trust.of(novelty))

        carry, decision = first
        start = world.at(starts.rows, starts.history), starts.history, carry, decision.action
        (dream, history, *_), steps = jax.lax.scan(step, start, jax.random.split(key, horizon))
        later, rewards, terminated, trusts = steps
        decisions = jax.tree.map(lambda x, xs: jnp.concatenate([x, *xs]), decision, later)
        taken, values = (x.reshape(horizon + 1, -1) for x in self.of(decisions))
        discounts = self.scales.discount * ~terminated
        targets, value = trusted_returns(rewards, discounts, trusts, taken, values)
        # A step is worth learning from as far as all the steps up to it are believed.
        alive = jnp.concatenate([jnp.ones_like(terminated[:1]), ~terminated[:-1]])
        weights = jnp.cumprod(trusts * alive, axis=0).ravel()
        taught = decisions.details.history, decisions.action
        histories, actions = jax.tree.map(lambda x: x[: len(weights)], taught)
        lessons = CriticBatch(*self._seen(histories), actions, targets.ravel(), weights)
        ends = Starts(history, starts.rows if dream.row is None else dream.row)
        return Dreamed(value, trusts[0].mean(), lessons, ends, (trusts * ~terminated).prod(0))

    def appraised(
        self,
        world: Simulator,
        trust: Trust,
        rows: Rows,
        counts: Bool[Array, " batch"],
        key: PRNGKeyArray,
    ) -> Trust:
        """Sets the model's and the critics' forecasts for these real steps beside what came."""
        table, frames = world.buffer.table, self.policy.frames
        history, action = table.history(rows, frames), table.actions[rows]
        likeliest = Noise.draw(self.policy.layout, key, len(rows), Sampling(temperature=0))

        def worth(observation: Any, reward: Values, terminated: Bool[Array, " batch"]) -> Values:
            decision = self.policy.decide(history.then(action, observation), likeliest)
            later = self.scales.discount * self.critics.of(decision)[1].mean(0)
            return self.scales.reward * reward + jnp.where(terminated, 0, later)

        def drawn(key: PRNGKeyArray) -> tuple[Values, Values]:
            *step, info = world.step(world.at(rows), action, key)[1]
            return worth(*step), info.get("disagreement", jnp.zeros(len(rows)))

        model, disagreement = jax.lax.map(drawn, jax.random.split(key))
        return trust.measured(
            real=worth(table.observed(rows + 1), table.rewards[rows], table.terminated[rows]),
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
