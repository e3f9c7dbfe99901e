"""A policy acting in a real env, one step at a time."""

import functools
from collections.abc import Callable, Iterator
from itertools import islice, repeat
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from simple_rl.data.batches import History, Observations
from simple_rl.envs.stepping import Behavior, Earlier, Feedback, held
from simple_rl.policies.distributions import Noise, Sampling
from simple_rl.policies.policy import Policy
from simple_rl.spaces.layouts import Layout, Layouts
from simple_rl.trainer import devices

STRETCH = 100  # Steps.
TEMPERATURES = 0, 0, 1, 2, 2  # Of discrete actions. Each stretch draws one.

Act = Callable[[Observations, Feedback], NDArray[Any]]


def behavior(
    policy: Policy, sampling: Sampling, hold: int = 1, class_hold: int = 1
) -> Callable[..., Act]:
    """A `Behavior`. The noise of continuous actions is held for up to `hold` steps, as
    `random_behavior` holds actions, and that of discrete ones for up to `class_hold`.
    """
    # Flat leaves, because taking a module apart at each step costs more than running it.
    leaves, structure = jax.tree.flatten(policy)
    leaves = jax.device_put(jax.device_get(leaves))  # On one device, wherever training had them.
    begin, act, overridden = _compiled(structure)

    def episode(seed: int, earlier: Earlier = (), standing: Any = None) -> Act:
        """`standing` is the action in force before the first, if that is known."""
        before = policy.layout.blank if standing is None else standing
        generator, carry = np.random.default_rng(seed), None
        noises = _noises(policy.layout, sampling, generator, hold, class_hold)

        def act_once(observation: Observations, feedback: Feedback, instead: Any = None) -> Any:
            nonlocal carry
            noise = next(noises) if instead is None else next(noises)._replace(instead=instead)
            with devices.single_precision():
                if carry is None:
                    carry = begin(leaves, observation, before)
                elif feedback.applied is not None:
                    carry = overridden(leaves, carry, np.float32(feedback.applied))
                carry, action = act(leaves, carry, observation, noise)
            return np.asarray(action)

        for observation, action in earlier:
            act_once(observation, Feedback(), instead=action)
        return act_once

    return episode


def warm_up(behavior: Behavior, layouts: Layouts) -> None:
    """Compiles all that acting can need, so that no real system has to wait for that."""
    seen, action = (layout.make(np.zeros) for layout in layouts)
    for earlier in (), [(seen, action)] * 2:
        act = behavior(0, earlier)
        for _ in range(2):
            act(seen, Feedback(0.0, action, action))


def _noises(
    layout: Layout, sampling: Sampling, generator: np.random.Generator, hold: int, class_hold: int
) -> Iterator[Noise]:
    def stream(longest: int) -> Iterator[Noise]:
        draw = functools.partial(Noise.on_host, layout, sampling=sampling)
        return held(draw, generator, longest) if longest > 1 else map(draw, repeat(generator))

    if not layout.classes:
        return stream(hold)
    noises = stream(class_hold)
    if layout.reals and hold != class_hold:
        noises = (x._replace(normal=y.normal) for x, y in zip(noises, stream(hold), strict=True))
    return _varied_temperature(noises, generator) if class_hold > 1 else noises


def _varied_temperature(noises: Iterator[Noise], generator: np.random.Generator) -> Iterator[Noise]:
    """Greedy for some stretches, and at a doubled temperature for others.

    Some rewards come only to a long run of the right actions, which a constant epsilon would never
    let happen. But an action that had bad luck at first must be tried again.
    """
    while True:
        temperature = np.float32(generator.choice(TEMPERATURES))
        yield from (x._replace(gumbel=temperature * x.gumbel) for x in islice(noises, STRETCH))


@functools.lru_cache(16)
def _compiled(structure: Any) -> tuple[Callable[..., Any], ...]:
    """Once for all weights of one architecture, and for all temperatures."""

    def begin(leaves: list[jax.Array], observation: Observations, before: jax.Array) -> Any:
        policy = structure.unflatten(leaves)
        first = History.first(_batch_of_one(observation), before, policy.frames)
        return policy.begin(first)

    def act(leaves: list[jax.Array], carry: Any, observation: Observations, noise: Noise) -> Any:
        carry, decision = structure.unflatten(leaves).act(carry, _batch_of_one(observation), noise)
        return carry, decision.action[0]

    def overridden(leaves: list[jax.Array], carry: Any, action: jax.Array) -> Any:
        return structure.unflatten(leaves).overridden(carry, action[None])

    return jax.jit(begin), jax.jit(act), jax.jit(overridden)


def _batch_of_one(observation: Observations) -> Observations:
    return jax.tree.map(lambda x: x[None], observation)
