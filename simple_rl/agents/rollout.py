"""The one closed-loop rollout: a policy acts in a simulator, inside a compiled function."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from simple_rl.models.model import Prediction
from simple_rl.models.simulator import Simulator
from simple_rl.policies.distributions import Noise
from simple_rl.policies.policy import Decision, Policy
from simple_rl.trainer import devices

# (state, action, that step's chance) to (state, prediction). A state has an `observation`.
StepFunction = Callable[[Any, Float[Array, "batch action"], Any], tuple[Any, Prediction]]


class ClosedLoop(NamedTuple):
    state: Any  # The simulator's.
    carry: Any  # The policy's.

    @classmethod
    def at(cls, simulator: Simulator, policy: Policy, rows: Int[Array, " batch"]) -> Self:
        """From real states."""
        history = devices.spread(simulator.buffer.table.history(rows, policy.frames))
        return cls(simulator.at(rows), policy.begin(history))


class Transitions(NamedTuple):
    """Every array begins with [time, batch]."""

    decisions: Decision
    predictions: Prediction


def rollout(
    policy: Policy,
    step: StepFunction,
    start: ClosedLoop,
    noise: Noise,
    chance: Any,
    restart: Callable[[Any], ClosedLoop] | None = None,
    unroll: bool = False,
    gate: Callable[[Array], Array] | None = None,
) -> tuple[ClosedLoop, Transitions]:
    """It can be differentiated. What terminates goes on regardless, unless there is a `restart`.

    The policy's `noise` and the simulator's `chance`, which is usually its keys, begin with the
    time axis, and so set the horizon. A `gate` stands between an action and all that follows it.
    """

    def advance(now: ClosedLoop, each: tuple[Noise, Any]) -> tuple[ClosedLoop, Transitions]:
        noise, chance = each
        carry, decision = policy.act(now.carry, now.state.observation, noise)
        action = gate(decision.action) if gate else decision.action
        state, prediction = step(now.state, action, chance)
        then = ClosedLoop(state, policy.overridden(carry, action) if gate else carry)
        if restart:
            then = where(prediction.terminated, restart(chance), then)
        return then, Transitions(decision, prediction)

    return jax.lax.scan(advance, start, (noise, chance), unroll=unroll)


def alive(terminated: Bool[Array, "time batch"]) -> Bool[Array, "time batch"]:
    """The steps up to and with the first termination."""
    return jnp.cumsum(terminated, axis=0) == terminated


def where(chosen: Bool[Array, " batch"], these: Any, others: Any) -> Any:
    """Row by row, between two trees of batches."""

    def choose(new: Array, old: Array) -> Array:
        return jnp.where(chosen.reshape(-1, *[1] * (old.ndim - 1)), new, old)

    return jax.tree.map(choose, these, others)
