"""Finds and makes the real env."""

import functools
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium

from simple_rl.config.types import Count, Depth, Positive, Weight
from simple_rl.core.errors import Error, Interrupted, UsageError, missing_extra, suggestion
from simple_rl.envs import games, wrappers
from simple_rl.spaces import structure

GymEnv = gymnasium.Env[Any, Any]
Factory = Callable[..., Any]


@dataclass(frozen=True)
class Env:
    """The real env. Its `id` is a Gymnasium id, `module:Id` or `file.py:factory`."""

    id: str | None = None  # None where Python hands over a factory.
    kwargs: dict[str, Any] = field(default_factory=dict)
    legacy_gym: bool = False
    repeatable: bool = True
    atari_100k: bool = False
    action_repeat: Depth = 1
    reset_options: dict[str, Any] | None = None
    given: tuple[str | int, ...] = ()  # Keys of a Dict, or positions in a flat Box.
    track: dict[str | int, str | int | float] = field(default_factory=dict)  # Reading: setpoint.
    ignore: tuple[str, ...] = ()
    period: Positive | None = None  # Seconds between steps.
    in_process: bool = False
    step_seconds: Positive | None = None
    retries: Count = 0
    grace_seconds: Weight = 60.0  # For `close`, and for hardware to finish its step at a stop.
    resources: dict[str, Weight] | None = None  # Of each copy on Ray, such as {'CPU': 2}.

    def __post_init__(self) -> None:
        if self.period and self.repeatable:
            raise ValueError("period is for a real system, so set Env.repeatable = False too")

    @property
    def patience(self) -> float:
        """How long a stop waits for a call that seems to hang. A simulator can take it again."""
        return min(1.0, self.grace_seconds) if self.repeatable else self.grace_seconds


# These say where and how an env is run, and change no result.
HOSTING = ("in_process", "step_seconds", "retries", "grace_seconds", "resources")


class EnvError(Error):
    """The env raised, or returned something that cannot be right."""


def names_code(env_id: str) -> bool:
    return ":" in env_id


def anchored(env_id: str, folder: Path) -> str:
    """With its file's full path, so that a run resumes from any working directory."""
    file, _, name = env_id.rpartition(":")
    if not file.endswith(".py"):
        return env_id
    path = Path(file).expanduser()
    return f"{(folder / path if (folder / path).exists() else path).resolve()}:{name}"


def maker(settings: Env, factory: Factory | None = None) -> Callable[[], GymEnv]:
    """A function that makes the env, in this process or in a worker."""
    source: Any = factory
    if factory is None and not settings.legacy_gym:
        # A worker has not run the script that registered the id, so it gets the whole entry.
        source = gymnasium.registry.get(settings.id or "")
    protocol = games.ATARI_100K if settings.atari_100k and games.is_atari(settings.id) else {}
    return functools.partial(_make_wrapped, settings, source, {**protocol, **settings.kwargs})


def check_named(settings: Env, registered: bool = True) -> tuple[str, str]:
    """The id's module or file, and its name, checked as far as can be without running anything."""
    if settings.id is None:
        raise UsageError("no env is named: give --env, or set Env.id")
    module, _, name = settings.id.rpartition(":")
    if module.endswith(".py") and not Path(module).is_file():
        raise UsageError(f"the env's file {module} does not exist")
    return module, name if module or settings.legacy_gym or not registered else _registered(name)


def _make_wrapped(settings: Env, source: Any, kwargs: dict[str, Any]) -> GymEnv:
    try:
        env = _make(settings, source, kwargs)
    except UsageError as error:
        if "keyword argument 'render_mode'" not in str(error):
            raise
        # An old env is told at each call how to render.
        env = _make(settings, source, {x: kwargs[x] for x in kwargs if x != "render_mode"})
    env = games.wrapped(env, settings.atari_100k)
    if settings.ignore:
        space = functools.reduce(structure.without, settings.ignore, env.observation_space)
        env = gymnasium.Wrapper(env)
        # The server leaves out the rest, once a baseline has seen it.
        env.observation_space = space
    if settings.reset_options is not None:
        env = wrappers.ResetOptions(env, settings.reset_options)
    return wrappers.RepeatAction(env, settings.action_repeat) if settings.action_repeat > 1 else env


def _make(settings: Env, source: Any, kwargs: dict[str, Any]) -> GymEnv:
    try:
        if callable(source):
            return _modern(source(**kwargs))
        if source:
            return gymnasium.make(source, disable_env_checker=True, **kwargs)
        module, name = check_named(settings)
        if module.endswith(".py"):
            return _modern(named(f"{module}:{name}")(**kwargs))
        if module:
            _import(module)
        if settings.legacy_gym:
            return _modern(_make_legacy(name, kwargs))
        return gymnasium.make(_registered(name), disable_env_checker=True, **kwargs)
    except gymnasium.error.DependencyNotInstalled as error:
        for extra in ("mujoco", "box2d"):
            if extra in str(error).lower():
                raise missing_extra(f"the env {settings.id}", extra) from error
        raise UsageError(f"the env {settings.id} lacks a package: {error}") from error
    except (Error, Interrupted):
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, TypeError) and any(
            f"keyword argument {key!r}" in str(error) for key in kwargs
        ):
            raise UsageError(f"the env does not take these arguments: {error}") from error
        raise EnvError(f"making the env failed:\n{traceback.format_exc().rstrip()}") from error


def _registered(name: str) -> str:
    games.register(name)
    known = gymnasium.registry
    if name not in known and not any(each.startswith(f"{name}-v") for each in known):
        raise UsageError(
            f"no env is registered as {name!r}{suggestion(name, known, cutoff=0.8) or '.'} If a "
            f"package registers it as it is imported, name that too, as in --env PACKAGE:{name}"
        )
    return name


def _import(module: str) -> Any:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(f"cannot import the module {module}: {error}") from error


def named(text: str) -> Factory:
    """The function or class that `file.py:name` or `module:name` stands for."""
    source, _, name = text.rpartition(":")
    if not source.endswith(".py"):
        module = _import(source)
    elif (path := Path(source)).is_file():
        module = _load(path.resolve(), path.stat().st_mtime_ns)
    else:
        raise UsageError(f"the file {source} does not exist")
    found: Factory | None = getattr(module, name, None)
    if not callable(found):
        hint = suggestion(name, vars(module))
        raise UsageError(f"{source} has no function or class named {name}{hint}")
    return found


@functools.cache
def _load(path: Path, modified: int) -> Any:
    """Runs the file once for each version of it, with its neighbours importable.

    It gets its own name where that is free, so that a process which it spawns can import it.
    """
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    free = path.stem.isidentifier() and path.stem not in sys.modules
    own = free and (found := importlib.util.find_spec(path.stem)) and found.origin == str(path)
    name = path.stem if own else f"simple_rl_env_{path.stem}"
    specification = importlib.util.spec_from_file_location(name, path)
    assert specification is not None and specification.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


def _make_legacy(name: str, kwargs: dict[str, Any]) -> Any:
    try:
        import gym
    except ImportError as error:
        raise missing_extra("Env.legacy_gym", "gym") from error
    from simple_rl.envs import old_gym

    if name not in gym.envs.registry:
        raise UsageError(f"gym has no env {name!r}{suggestion(name, gym.envs.registry)}")
    return old_gym.make(gym.envs.registry[name], kwargs)


def _modern(env: Any) -> GymEnv:
    if isinstance(env, gymnasium.Env):
        return env
    if isinstance(env, gymnasium.vector.VectorEnv):
        return wrappers.unbatched(env)
    if "gym" in sys.modules and isinstance(env, sys.modules["gym"].Env):
        from simple_rl.envs import old_gym

        return old_gym.LegacyEnv(env)
    raise UsageError(f"the env's factory returned {env!r:.80}, which is no gymnasium.Env")
