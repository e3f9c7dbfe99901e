"""Plays one episode in a real env, and checks all that the env returns."""

import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from simple_rl.envs.codec import LARGEST, Codecs
from simple_rl.envs.layouts import Layout
from simple_rl.envs.making import EnvError
from simple_rl.process import seeds
from simple_rl.process.errors import UsageError
from simple_rl.process.signals import stop
from simple_rl.storage.archive import Arrays

Value = TypeVar("Value")
Choose = Callable[[NDArray[Any]], NDArray[Any]]  # A flat observation in, a flat action out.
Earlier = Sequence[tuple[Any, NDArray[Any]]]  # An episode's flat observations and actions so far.


class Player(Protocol):
    def __call__(self, seed: int, earlier: Earlier = (), /) -> Choose:
        """Begins an episode, or takes one up."""


class Steppable(Protocol):
    def reset(self, *, seed: int) -> tuple[Any, Any]: ...
    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]: ...
    def close(self) -> None: ...


class Step(NamedTuple):
    observation: Arrays
    action: Arrays
    reward: float
    next_observation: Arrays
    terminated: bool
    truncated: bool  # By the env itself, as at its time limit.


def random_player(actions: Layout, longest_hold: int = 1) -> Player:
    """Holds a uniform action for n steps, with a chance that falls as 1 / n**2.

    Fresh actions at every step mostly cancel out, and so reach little of a physical system.
    """

    def begin(seed: int, earlier: Earlier = ()) -> Choose:
        chosen = held(actions.uniform, np.random.default_rng(seed), longest_hold)
        return lambda _: next(chosen)

    return begin


def held(
    draw: Callable[[np.random.Generator], Value], generator: np.random.Generator, longest: int
) -> Iterator[Value]:
    while True:
        yield from [draw(generator)] * min(generator.zipf(2), longest)


def play(
    env: Steppable, codecs: Codecs, player: Player, seed: int, limit: int, name: str
) -> Iterator[Step]:
    """Up to `limit` steps. `name` tells the user which episode it was if the env fails."""
    choose = player(seeds.derive(seed, "actions"))
    return play_on(env, codecs, choose, begun(env, codecs, seed, name), range(limit), name)


def begun(env: Steppable, codecs: Codecs, seed: int, name: str) -> Arrays:
    """The first observation."""
    stop.check()
    with _blamed(f"{name}, at its reset"):
        value = env.reset(seed=seed)[0]
    return _checked(codecs, value, 0, f"{name}, at its reset")


def play_on(
    env: Steppable, codecs: Codecs, choose: Choose, observation: Arrays, steps: range, name: str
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
    with _blamed(where):
        value, reward, terminated, truncated, _ = env.step(action)
        reward = float(np.asarray(reward).item())
        terminated, truncated = bool(terminated), bool(truncated)
    following = _checked(codecs, value, reward, where)
    return Step(observation, recorded, reward, following, terminated, truncated)


def _checked(codecs: Codecs, observation: Any, reward: float, where: str) -> Arrays:
    try:
        if not math.fabs(reward) < LARGEST:
            raise ValueError(f"the reward is {reward}")
        return codecs.observation.split(observation)
    except ValueError as error:
        raise EnvError(f"the env returned a bad value in {where}: {error}") from error


@contextmanager
def _blamed(where: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except EnvError as error:  # From a worker, with the traceback from there.
        raise EnvError(f"the env failed in {where}:\n{error}") from error
    except Exception as error:
        stop.check()  # A simulator may die of the very signal that asks us to stop.
        raise EnvError(f"the env failed in {where}:\n{traceback.format_exc().rstrip()}") from error
