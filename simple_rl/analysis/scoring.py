"""`evaluate`: scores a saved policy in the real env."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from simple_rl.config.binding import overridden
from simple_rl.core import progress, seeds
from simple_rl.core.errors import UsageError
from simple_rl.core.signals import stop
from simple_rl.envs import making
from simple_rl.envs.client import EnvClient
from simple_rl.envs.pool import EnvPool
from simple_rl.envs.stepping import play
from simple_rl.policies.saved import load_policy
from simple_rl.run import evaluator
from simple_rl.run.settings import Eval, stored
from simple_rl.spaces.codec import Codecs
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.metrics import Row
from simple_rl.trainer import devices


@stop.listening()
@devices.set_up_jax()
def evaluate(
    path: str | os.PathLike[str],
    episodes: int = 10,
    seed: int = 0,
    env: str | None = None,
    bindings: Sequence[str] = (),
    max_steps: int | None = None,
    on_frame: Callable[[Any], None] | None = None,
) -> dict[str, Any]:
    """`on_frame` gets what the env renders during the first episode."""
    policy = load_policy(path)
    settings, limit = policy.env, Eval.max_steps
    if Path(path).is_dir():
        run = stored(RunDirectory.existing(path)).settings
        options = (
            run.env.reset_options if run.eval.reset_options is None else run.eval.reset_options
        )
        scenario: Any = {"kwargs": run.env.kwargs | run.eval.kwargs, "reset_options": options}
        settings, limit = dataclasses.replace(run.env, **scenario), run.eval.max_steps
    elif settings.id and making.names_code(settings.id):
        settings = dataclasses.replace(settings, id=None)
    if env is not None and env != settings.id:
        own: dict[str, Any] = {} if Path(path).is_dir() else {"kwargs": {}, "reset_options": None}
        settings = dataclasses.replace(settings, id=env, **own)
    settings = overridden(settings, bindings)
    if settings.id is None:
        raise UsageError(f"{path} does not name its env by a plain Gymnasium id; give --env")
    if on_frame:
        settings = dataclasses.replace(
            settings, kwargs=settings.kwargs | {"render_mode": "rgb_array"}
        )
    limit, scores = max_steps or limit, []

    def episode(number: int, env: EnvClient) -> Iterator[Row]:
        played = _Filmed(env, on_frame) if on_frame and number == 0 else env
        episode_seed, name = seeds.derive(seed, "evaluate", number), f"episode {number}"
        steps = play(played, policy.codecs, policy.behavior, episode_seed, limit, name)
        *_, score = evaluator.running_score(steps)
        yield score

    with closing(EnvPool(settings)) as envs, progress.bar("evaluate", 0, episodes) as show:
        codecs = Codecs.of(*envs.spaces[:2], policy.codecs.observation.images)
        codecs.check_same(policy.codecs, "the policy")
        for score in envs.run([functools.partial(episode, n) for n in range(episodes)]):
            scores.append(score)
            show(len(scores))
    evaluator.warn_of_cut(scores)
    returns = [score["return"] for score in scores]
    return {
        "mean_return": float(np.mean(returns)),
        "std_return": float(np.std(returns)),
        "returns": returns,
        "lengths": [score["length"] for score in scores],
        **evaluator.info_of(scores),
    }


class _Filmed:
    def __init__(self, env: EnvClient, on_frame: Callable[[Any], None]) -> None:
        self._env, self._on_frame = env, on_frame

    @property
    def signals(self) -> dict[str, Any]:
        return self._env.signals

    def reset(self, *, seed: int, options: dict[str, Any] | None = None) -> Any:
        return self._env.reset(seed=seed, options=options)

    def step(self, action: Any, tracked: Any = None) -> Any:
        result = self._env.step(action, tracked)
        self._on_frame(self._env.render())
        return result
