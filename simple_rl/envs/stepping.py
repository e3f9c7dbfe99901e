"""Steps a real env through one episode, and checks all that the env returns."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from simple_rl.core import seeds
from simple_rl.core.signals import stop
from simple_rl.data.episodes import Step
from simple_rl.envs.making import EnvError
from simple_rl.spaces.codec import Codecs
from simple_rl.spaces.fields import LARGEST
from simple_rl.spaces.layouts import Layout, vector_of
from simple_rl.spaces.structure import MASK
from simple_rl.storage.archive import Arrays

Value = TypeVar("Value")
PolicyFunction = Callable[[NDArray[Any]], NDArray[Any]]  # A flat observation in, a flat action out.
Earlier = Sequence[tuple[Any, NDArray[Any]]]  # An episode's flat observations and actions so far.


class BadValue(EnvError):
    """The env returned something that cannot be learned from."""


class Behavior(Protocol):
    """A behaviour policy: whatever chooses the actions in a real env."""

    def __call__(self, seed: int, earlier: Earlier = (), /) -> PolicyFunction:
        """Begins an episode, or takes one up."""


class Steppable(Protocol):
    def reset(self, *, seed: int) -> tuple[Any, Any]: ...
    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]: ...


def random_behavior(actions: Layout, longest_hold: int = 1) -> Behavior:
    """Uniform actions, each held for n steps with `P(n) ~ 1 / n**2`, as in ez-greedy exploration
    (Dabney et al., 2021). Fresh ones at every step mostly cancel out in a physical system.
    """
    limits, cuts = actions.filter, np.cumsum(actions.classes)[:-1]

    def draw(generator: np.random.Generator) -> tuple[NDArray[Any], NDArray[Any]]:
        return generator.uniform(-1, 1, actions.reals), generator.random(sum(actions.classes))

    def begin(seed: int, earlier: Earlier = ()) -> PolicyFunction:
        draws = held(draw, np.random.default_rng(seed), longest_hold)

        def act(observation: NDArray[Any]) -> NDArray[Any]:
            reals, scores = next(draws)
            parts = np.split(limits.masked(scores, vector_of(observation)), cuts)
            return np.array([*reals, *(x.argmax() for x in parts if x.size)], np.float32)

        return act

    return begin


def held(
    draw: Callable[[np.random.Generator], Value], generator: np.random.Generator, longest: int
) -> Iterator[Value]:
    while True:
        yield from [draw(generator)] * min(generator.zipf(2), longest)


def play(
    env: Steppable, codecs: Codecs, behavior: Behavior, seed: int, limit: int, name: str
) -> Iterator[Step]:
    """Up to `limit` steps. `name` tells the user which episode it was if the env fails."""
    policy = behavior(seeds.derive(seed, "actions"))
    return play_on(env, codecs, policy, begun(env, codecs, seed, name), None, range(limit), name)


def begun(env: Steppable, codecs: Codecs, seed: int, name: str) -> Arrays:
    """The first observation."""
    stop.check()
    with located(f"{name}, at its reset"):
        value, info = env.reset(seed=seed)
    return _checked(codecs, value, 0, info, f"{name}, at its reset")[0]


def play_on(
    env: Steppable,
    codecs: Codecs,
    policy: PolicyFunction,
    observation: Arrays,
    previous: Arrays | None,
    steps: range,
    name: str,
) -> Iterator[Step]:
    """From this observation, which the `previous` action led to. All actions pass the filter."""
    seeing, acting = codecs
    limits = acting.filter()
    for index in steps:
        proposed = limits.decode(policy(seeing.encode_one(observation)))
        previous = acting.unflatten(limits(proposed, previous and acting.flatten(previous)))
        yield (
            step := stepped(
                env, codecs, observation, acting.member(previous), f"{name}, step {index}"
            )
        )
        if step.terminated or step.truncated:
            return
        observation = step.next_observation


def stepped(env: Steppable, codecs: Codecs, observation: Arrays, action: Any, where: str) -> Step:
    stop.check()
    recorded = codecs.action.split(action)  # Before the env can change it in place.
    with located(where):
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
def located(where: str) -> Iterator[None]:
    try:
        yield
    except EnvError as error:
        stop.check()  # A simulator may die of the very signal that asks us to stop.
        raise type(error)(f"the env failed in {where}:\n{error}") from error.__cause__
