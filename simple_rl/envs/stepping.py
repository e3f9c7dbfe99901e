"""Plays one episode in a real env, and checks all that the env returns."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from simple_rl.core import seeds
from simple_rl.core.signals import stop
from simple_rl.envs.making import EnvError
from simple_rl.spaces.codec import Codecs
from simple_rl.spaces.fields import LARGEST
from simple_rl.spaces.layouts import Layout
from simple_rl.spaces.structure import MASK
from simple_rl.storage.archive import Arrays

Value = TypeVar("Value")
PolicyFunction = Callable[[NDArray[Any]], NDArray[Any]]  # A flat observation in, a flat action out.
Earlier = Sequence[tuple[Any, NDArray[Any]]]  # An episode's flat observations and actions so far.


class BadValue(EnvError):
    """The env returned something that cannot be learned from."""


class Behavior(Protocol):
    def __call__(self, seed: int, earlier: Earlier = (), /) -> PolicyFunction:
        """Begins an episode, or takes one up."""


class Steppable(Protocol):
    def reset(self, *, seed: int) -> tuple[Any, Any]: ...
    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]: ...


class Step(NamedTuple):
    observation: Arrays
    action: Arrays
    reward: float
    next_observation: Arrays
    terminated: bool
    truncated: bool  # By the env itself, as at its time limit.


def random_behavior(actions: Layout, longest_hold: int = 1) -> Behavior:
    """Holds a uniform action for n steps, with a chance that falls as 1 / n**2.

    Fresh actions at every step mostly cancel out, and so reach little of a physical system.
    """

    def begin(seed: int, earlier: Earlier = ()) -> PolicyFunction:
        generator = np.random.default_rng(seed)
        previous = earlier[-1][1] if earlier else actions.blank
        wishes = held(actions.uniform, generator, longest_hold)

        def choose(observation: NDArray[Any]) -> NDArray[Any]:
            nonlocal previous
            previous = _permitted(actions, next(wishes), previous, observation, generator)
            return previous

        return choose

    return begin


def _permitted(
    layout: Layout,
    wish: NDArray[Any],
    previous: NDArray[Any],
    observation: NDArray[Any],
    generator: np.random.Generator,
) -> NDArray[Any]:
    """As near to the wish as the rates allow, and with a masked class drawn anew."""
    action = wish.copy()
    if layout.rates:
        action[: layout.reals] = action[: layout.reals].clip(*layout.window(previous))
    if layout.mask:
        rows = np.split(layout.allowed(observation), np.cumsum(layout.classes)[:-1])
        for entry, allowed in enumerate(rows, layout.reals):
            if not allowed[int(action[entry])]:
                action[entry] = generator.choice(np.flatnonzero(allowed))
    return action


def held(
    draw: Callable[[np.random.Generator], Value], generator: np.random.Generator, longest: int
) -> Iterator[Value]:
    while True:
        yield from [draw(generator)] * min(generator.zipf(2), longest)


def play(
    env: Steppable, codecs: Codecs, behavior: Behavior, seed: int, limit: int, name: str
) -> Iterator[Step]:
    """Up to `limit` steps. `name` tells the user which episode it was if the env fails."""
    choose = behavior(seeds.derive(seed, "actions"))
    return play_on(env, codecs, choose, begun(env, codecs, seed, name), range(limit), name)


def begun(env: Steppable, codecs: Codecs, seed: int, name: str) -> Arrays:
    """The first observation."""
    stop.check()
    with blamed(f"{name}, at its reset"):
        value, info = env.reset(seed=seed)
    return _checked(codecs, value, 0, info, f"{name}, at its reset")[0]


def play_on(
    env: Steppable, codecs: Codecs, choose: PolicyFunction, observation: Arrays, steps: range, name: str
) -> Iterator[Step]:
    for index in steps:
        action = codecs.action.decode(choose(codecs.observation.encode_one(observation)))
        yield (step := stepped(env, codecs, observation, action, f"{name}, step {index}"))
        if step.terminated or step.truncated:
            return
        observation = step.next_observation


def stepped(env: Steppable, codecs: Codecs, observation: Arrays, action: Any, where: str) -> Step:
    stop.check()
    recorded = codecs.action.split(action)  # Before the env can change it in place.
    with blamed(where):
        value, reward, terminated, truncated, info = env.step(action)
    following, reward = _checked(codecs, value, reward, info, where)
    return Step(observation, recorded, reward, following, bool(terminated), bool(truncated))


def _checked(
    codecs: Codecs, observation: Any, reward: Any, info: dict[str, Any], where: str
) -> tuple[Arrays, float]:
    try:
        rewards = np.asarray(reward)
        if rewards.size != 1:
            raise ValueError(
                f"the reward has shape {rewards.shape}, and must be one number. Weigh its parts "
                "into one, in the env or with gymnasium.wrappers.TransformReward"
            )
        if rewards.dtype.kind not in "biuf" or not math.fabs(rewards.item()) < LARGEST:
            raise ValueError(f"the reward is {reward}")
        return codecs.observation.split(observation, mask=info.get(MASK)), float(rewards.item())
    except ValueError as error:
        raise BadValue(f"the env returned a bad value in {where}: {error}") from error


@contextmanager
def blamed(where: str) -> Iterator[None]:
    try:
        yield
    except EnvError as error:
        stop.check()  # A simulator may die of the very signal that asks us to stop.
        raise type(error)(f"the env failed in {where}:\n{error}") from error.__cause__
