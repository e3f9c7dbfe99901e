"""The side that holds an env. It answers requests with plain values, and fails with `Error`."""

import copy
import itertools
import os
import pickle
import random
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import gymnasium
import numpy as np

from simple_rl.core.errors import Error, Interrupted, UsageError
from simple_rl.envs import goals, wrappers
from simple_rl.envs.controllers import UserController
from simple_rl.envs.making import EnvError, GymEnv
from simple_rl.spaces import structure
from simple_rl.spaces.fields import LARGEST
from simple_rl.spaces.structure import MASK
from simple_rl.storage import fingerprints

# Their statistics move with every step, and a policy file does not hold them.
STATEFUL = (gymnasium.wrappers.NormalizeObservation, gymnasium.wrappers.NormalizeReward)
# Beside `MASK`, the keys of the signals: what is passed on of a call, in the place of its info.
NUMBERS, APPLIED, CONTROLLER = "numbers", "intervene_action", "controller_action"
MOST_NUMBERS = 64


class EnvServer:
    _controller: UserController | None = None

    def answer(self, method: str, argument: Any) -> Any:
        try:
            return getattr(self, f"_{method}")(argument)
        except (Error, Interrupted):
            raise
        except (Exception, SystemExit) as error:
            quits = "it tried to end the program\n" * isinstance(error, SystemExit)
            raise EnvError(quits + traceback.format_exc().rstrip()) from error

    def reply(self, request: bytes) -> bytes:
        """`answer`, for another process: its result or its error."""
        try:
            return pickle.dumps(self.answer(*pickle.loads(request)))
        except Error as error:
            return pickle.dumps(error)
        except Exception:
            return pickle.dumps(EnvError(traceback.format_exc().rstrip()))

    def _make(self, make: Callable[[], GymEnv]) -> dict[str, Any]:
        env = self._env = make()
        self._asks_for_mask = env.has_wrapper_attr("action_masks")
        if not (hasattr(env, "observation_space") and hasattr(env, "action_space")):
            raise EnvError("the env must set observation_space and action_space as it is made")
        both = env.observation_space, env.action_space
        for space in both:
            list(structure.leaves(space))  # Refuses the kinds that we cannot describe.
        in_observation = isinstance(both[0], gymnasium.spaces.Dict) and MASK in both[0].spaces
        self._expects_mask = in_observation or isinstance(both[1], gymnasium.spaces.Box)
        for layer in _layers(env):
            if isinstance(layer, STATEFUL) and layer.update_running_mean:
                raise UsageError(
                    f"the env is wrapped in {type(layer).__name__}, whose statistics move with "
                    "every step: a resumed run or a deployed policy would get other numbers. "
                    "Remove it, since observations and rewards are normalised anyway"
                )
        return {
            "spaces": [structure.to_json(space) for space in both],
            "time_limit": wrappers.time_limit(env),
            "has_goals": goals.has_goals(env),
            "copies": env.get_wrapper_attr("copies") if _is_several(env) else 1,
            "identity": (os.getpid(), id(env.unwrapped)),
            "code": fingerprints.source_files([*_layers(env), env.unwrapped]),
        }

    def _attach(self, load: Callable[[], Any]) -> None:
        """From now on a controller sees every observation, and its action is among the signals."""
        self._controller = UserController(load())

    def _reset(self, request: tuple[int, dict[str, Any] | None]) -> tuple[Any, dict[str, Any]]:
        seed, options = request
        random.seed(seed)
        np.random.seed(seed)
        result = self._env.reset(seed=seed, **({} if options is None else {"options": options}))
        if not (isinstance(result, tuple) and len(result) == 2 and _is_info(result[1])):
            raise EnvError(f"reset must return (observation, info), and returned {result!r:.80}")
        signals = self._signals(result[1])
        self._expects_mask |= MASK in signals
        if self._controller:
            self._controller.reset(seed)
            signals[CONTROLLER] = _plain(self._controller(result[0], mask=signals.get(MASK)))
        return _plain(_within(self._env.observation_space, result[0])), signals

    def _step(self, request: tuple[Any, Any]) -> tuple[Any, ...]:
        action, tracked = request
        if self._controller and tracked is None:
            tracked = copy.deepcopy(action)
        result = self._env.step(action)
        if not isinstance(result, tuple | list) or len(result) != 5:
            raise EnvError(
                "step must return (observation, reward, terminated, truncated, info), and "
                f"returned {result!r:.80}"
            )
        observation, reward, terminated, truncated, info = result
        ends = bool(terminated), bool(truncated)
        signals = self._signals(info)
        if MASK in signals and not self._expects_mask:
            raise UsageError(f"the env's step gives an {MASK}, so its reset must give one too")
        if isinstance(info, Mapping):
            signals[NUMBERS] = _numbers(info)
            signals |= {APPLIED: _plain(info[APPLIED])} if info.get(APPLIED) is not None else {}
        if self._controller and not any(ends):
            told = {"mask": signals.get(MASK), "applied": signals.get(APPLIED, tracked)}
            try:
                signals[CONTROLLER] = _plain(self._controller(observation, **told))
            except EnvError as error:  # The step was taken, so it is stored before this is raised.
                signals[CONTROLLER] = error
        observation = _within(self._env.observation_space, observation)
        return _plain(observation), _plain(reward), *ends, signals

    def _signals(self, info: Any) -> dict[str, Any]:
        """The rest of the info may be large, or may not survive pickling."""
        if isinstance(info, Mapping) and MASK in info:
            return {MASK: _plain(info[MASK])}
        if self._asks_for_mask:
            return {MASK: _plain(self._env.get_wrapper_attr("action_masks")())}
        return {}

    def _goal_reward(self, pair: tuple[Any, Any]) -> Any:
        return goals.relabelled(self._env, *pair)

    def _render(self, _: None) -> Any:
        return wrappers.rendered(self._env)

    def _close(self, _: None) -> None:
        if env := vars(self).pop("_env", None):
            env.close()


class InProcessServer(EnvServer):
    """In the caller's process, with a working folder and global generators of its own."""

    def __init__(self) -> None:
        self._surroundings = _surroundings()

    def answer(self, method: str, argument: Any) -> Any:
        with self._apart():
            return super().answer(method, argument)

    @contextmanager
    def _apart(self) -> Iterator[None]:
        callers = _surroundings()
        _enter(*self._surroundings)
        try:
            yield
        finally:
            try:
                self._surroundings = _surroundings()
            finally:
                _enter(*callers)


def _surroundings() -> tuple[str | None, Any, Any]:
    folder = None
    with suppress(FileNotFoundError):  # An env may remove the scratch folder that it stands in.
        folder = os.getcwd()
    return folder, random.getstate(), np.random.get_state(legacy=False)


def _enter(folder: str | None, python: Any, numpy: Any) -> None:
    with suppress(FileNotFoundError):
        os.chdir(folder or ".")
    random.setstate(python)
    np.random.set_state(numpy)


def _layers(env: GymEnv) -> Iterator[GymEnv]:
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env


def _is_several(env: GymEnv) -> bool:
    return any(isinstance(layer, wrappers.OneOfSeveral) for layer in _layers(env))


def _numbers(info: Mapping[Any, Any]) -> dict[str, float]:
    found = {
        str(name): float(value)
        for name, value in info.items()
        if isinstance(value, int | float | np.bool_ | np.integer | np.floating)
        or (isinstance(value, np.ndarray) and value.shape == () and value.dtype.kind in "biuf")
        if name != APPLIED and abs(float(value)) < LARGEST
    }
    return dict(itertools.islice(found.items(), MOST_NUMBERS))


def _within(space: structure.Space, value: Any) -> Any:
    """Without the keys that the space lacks, such as those of `Env.ignore`."""
    if isinstance(space, gymnasium.spaces.Dict) and isinstance(value, Mapping):
        return {key: _within(space[key], value[key]) for key in value if key in space.spaces}
    return value


def _is_info(value: Any) -> bool:
    return value is None or isinstance(value, Mapping)


def _plain(value: Any) -> Any:
    """Without classes of the env's own, which the trainer would have to import."""
    if value is None or type(value) in (float, int, bool, str):
        return value
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return [_plain(each) for each in value]
    array = np.asarray(value)
    return array if array.dtype.kind in "biuf" else f"{value!r:.80}"
