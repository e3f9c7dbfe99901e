"""Steps a real env through one episode, and checks all that the env returns."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from simple_rl.core import seeds
from simple_rl.core.signals import stop
from simple_rl.data.episodes import BASELINE, FREEDOM, INFO, INTERVENED, LATE, TEST_SIGNAL, Step
from simple_rl.envs.making import EnvError
from simple_rl.envs.server import APPLIED, CONTROLLER, NUMBERS
from simple_rl.spaces.codec import Codec, Codecs
from simple_rl.spaces.fields import LARGEST
from simple_rl.spaces.layouts import Layout, vector_of
from simple_rl.spaces.structure import MASK
from simple_rl.storage.archive import Arrays

Value = TypeVar("Value")
Notes = dict[str, float]
Earlier = Sequence[tuple[Any, NDArray[Any]]]  # An episode's flat observations and actions so far.


class BadValue(EnvError):
    """The env returned something that cannot be learned from."""


class Feedback(NamedTuple):
    """What a policy may want to know beside the observation. Actions are flat and normalised."""

    reward: float | None = None  # Of the last step.
    applied: NDArray[Any] | None = None  # In the last step, if that was not the policy's action.
    controller: NDArray[Any] | None = None  # What the user's controller would do now.


class Flagged(NamedTuple):
    """An action, with notes on who chose it."""

    action: NDArray[Any]
    notes: Notes


# A flat observation in, a flat action out.
PolicyFunction = Callable[[Any, Feedback], NDArray[Any] | Flagged]


class Behavior(Protocol):
    """A behaviour policy: whatever chooses the actions in a real env."""

    def __call__(self, seed: int, earlier: Earlier = (), /) -> PolicyFunction:
        """Begins an episode, or takes one up."""


class Steppable(Protocol):
    @property
    def signals(self) -> dict[str, Any]: ...
    def reset(self, *, seed: int, options: dict[str, Any] | None = None) -> tuple[Any, Any]: ...
    def step(self, action: Any, tracked: Any = None) -> tuple[Any, Any, Any, Any, Any]: ...


def controller_behavior(seed: int, earlier: Earlier = ()) -> PolicyFunction:
    """The controller that is attached to the env, with nothing added."""
    return lambda _, feedback: Flagged(np.asarray(feedback.controller), {BASELINE: 1})


def random_behavior(actions: Layout, longest_hold: int = 1) -> Behavior:
    """Uniform actions, each held for n steps with `P(n) ~ 1 / n**2`, as in ez-greedy exploration
    (Dabney et al., 2021). Fresh ones at every step mostly cancel out in a physical system.
    """
    limits, cuts = actions.filter, np.cumsum(actions.classes)[:-1]

    def draw(generator: np.random.Generator) -> tuple[NDArray[Any], NDArray[Any]]:
        return generator.uniform(-1, 1, actions.reals), generator.random(sum(actions.classes))

    def begin(seed: int, earlier: Earlier = ()) -> PolicyFunction:
        draws = held(draw, np.random.default_rng(seed), longest_hold)

        def act(observation: NDArray[Any], _: Feedback) -> NDArray[Any]:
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
    env: Steppable,
    codecs: Codecs,
    behavior: Behavior,
    seed: int,
    limit: int,
    name: str,
    options: dict[str, Any] | None = None,
) -> Iterator[Step]:
    """Up to `limit` steps. `name` tells the user which episode it was if the env fails."""
    policy = behavior(seeds.derive(seed, "actions"))
    first = begun(env, codecs, seed, name, options)
    return play_on(env, codecs, policy, first, None, range(limit), name)


def begun(
    env: Steppable, codecs: Codecs, seed: int, name: str, options: dict[str, Any] | None = None
) -> Arrays:
    """The first observation."""
    stop.check()
    with located(f"{name}, at its reset"):
        value, info = env.reset(seed=seed, options=options)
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
    limits, feedback = acting.filter(), Feedback()
    for index in steps:
        where = f"{name}, step {index}"
        if CONTROLLER in env.signals:
            advice = _action(acting, env.signals[CONTROLLER], "the controller's action", where)
            feedback = feedback._replace(controller=limits.encode(acting.flatten(advice)))
        choice = policy(seeing.encode_one(observation), feedback)
        action, notes = choice if isinstance(choice, Flagged) else (choice, {})
        action = limits(limits.decode(action), previous and acting.flatten(previous))
        action = acting.member(acting.unflatten(action))
        yield (step := stepped(env, codecs, observation, action, notes, where))
        if step.terminated or step.truncated:
            return
        observation, previous = step.next_observation, step.action
        applied = acting.encode_one(previous) if INTERVENED in step.notes else None
        feedback = Feedback(step.reward, applied)


def stepped(
    env: Steppable, codecs: Codecs, observation: Arrays, action: Any, notes: Notes, where: str
) -> Step:
    stop.check()
    recorded, tracked = codecs.action.split(action), None  # Before the env can change it in place.
    if CONTROLLER in env.signals and _is_offset(notes):
        tracked = codecs.action.member(codecs.action.clipped(env.signals[CONTROLLER]))
    with located(where):
        value, reward, terminated, truncated, info = env.step(action, tracked)
    following, reward = _checked(codecs, value, reward, info, where)
    notes = {**notes, **{INFO + name: number for name, number in info.get(NUMBERS, {}).items()}}
    if info.get(LATE):
        notes[LATE] = 1
    if APPLIED in info:
        recorded, notes[INTERVENED] = _action(codecs.action, info[APPLIED], APPLIED, where), 1
    return Step(observation, recorded, reward, following, bool(terminated), bool(truncated), notes)


def _is_offset(notes: Notes) -> bool:
    """Whether the action is the controller's plus something, which it then is not told of.

    One in velocity form would add that up, step after step.
    """
    return notes.get(FREEDOM) != 1 and (TEST_SIGNAL in notes or BASELINE not in notes)


def _action(codec: Codec, value: Any, whose: str, where: str) -> Arrays:
    if isinstance(value, EnvError):
        raise BadValue(f"in {where}, {value}")
    try:
        return codec.clipped(value)
    except ValueError as error:
        raise BadValue(f"{whose} is bad in {where}: {error}") from error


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
