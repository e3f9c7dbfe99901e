"""A policy acting in a real env, one step at a time."""

import functools
from collections.abc import Callable, Iterator
from itertools import islice, repeat
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from simple_rl.data.batches import History, Observations
from simple_rl.envs.stepping import Earlier, PolicyFunction, held
from simple_rl.policies.distributions import Noise, Sampling
from simple_rl.policies.policy import Policy
from simple_rl.trainer import devices

STRETCH = 100  # Steps.
TEMPERATURES = 0, 0, 1, 2, 2  # Of discrete actions. Each stretch draws one.


def behavior(
    policy: Policy, sampling: Sampling, longest_hold: int = 1
) -> Callable[..., PolicyFunction]:
    """A `Behavior`. With `longest_hold`, the noise is held as `random_behavior` holds actions."""
    # Flat leaves, because taking a module apart at each step costs more than running it.
    leaves, structure = jax.tree.flatten(policy)
    leaves = jax.device_put(jax.device_get(leaves))  # On one device, wherever training had them.
    begin, act = _compiled(structure)

    def episode(seed: int, earlier: Earlier = (), standing: Any = None) -> PolicyFunction:
        """`standing` is the action in force before the first, if that is known."""
        before = policy.layout.blank if standing is None else standing
        generator, carry = np.random.default_rng(seed), None
        draw = functools.partial(Noise.on_host, policy.layout, sampling=sampling)
        noises = (
            held(draw, generator, longest_hold)
            if longest_hold > 1
            else map(draw, repeat(generator))
        )

        if longest_hold > 1 and policy.layout.classes:
            noises = _varied_temperature(noises, generator)

        def act_once(observation: Observations, instead: Any = None) -> NDArray[Any]:
            nonlocal carry
            noise = next(noises) if instead is None else next(noises)._replace(instead=instead)
            with devices.single_precision():
                carry = begin(leaves, observation, before) if carry is None else carry
                carry, action = act(leaves, carry, observation, noise)
            return np.asarray(action)

        for observation, action in earlier:
            act_once(observation, instead=action)
        return act_once

    return episode


def _varied_temperature(noises: Iterator[Noise], generator: np.random.Generator) -> Iterator[Noise]:
    """Greedy for some stretches, and at a doubled temperature for others.

    Some rewards come only to a long run of the right actions, which a constant epsilon would never
    let happen. But an action that had bad luck at first must be tried again.
    """
    while True:
        temperature = np.float32(generator.choice(TEMPERATURES))
        yield from (x._replace(gumbel=temperature * x.gumbel) for x in islice(noises, STRETCH))


@functools.lru_cache(16)
def _compiled(structure: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Once for all weights of one architecture, and for all temperatures."""

    def begin(leaves: list[jax.Array], observation: Observations, before: jax.Array) -> Any:
        policy = structure.unflatten(leaves)
        first = History.first(_batch_of_one(observation), before, policy.frames)
        return policy.begin(first)

    def act(leaves: list[jax.Array], carry: Any, observation: Observations, noise: Noise) -> Any:
        carry, decision = structure.unflatten(leaves).act(carry, _batch_of_one(observation), noise)
        return carry, decision.action[0]

    return jax.jit(begin), jax.jit(act)


def _batch_of_one(observation: Observations) -> Observations:
    return jax.tree.map(lambda x: x[None], observation)
