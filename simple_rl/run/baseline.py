"""The baseline: the controller that the user already has, and how far a run may depart from it."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from simple_rl.config.types import Depth, Share, Weight
from simple_rl.core.errors import UsageError
from simple_rl.envs import making
from simple_rl.policies.saved import load_policy

FROM_PYTHON = "<from Python>"  # Stands in the config for a controller that was handed over.


@dataclass(frozen=True)
class Baseline:
    controller: str | None = None  # `file.py:name`, `module:name`, a policy file or a run.
    warm_start: bool = False  # From the weights of that run.
    epochs: Depth = 3  # In which it acts alone, before anything is learned.
    test_signal: Share = 0.03  # Its largest amplitude, as a share of each action's range.
    margin: Weight = 0.25  # It takes over this share of a reading's range beyond that range.


def is_code(name: str) -> bool:
    return ":" in name and not os.path.exists(name)


def anchored(name: str, folder: Path) -> str:
    """With a full path, so that a run resumes from any working directory."""
    if is_code(name) or name == FROM_PYTHON:
        return making.anchored(name, folder)
    return os.path.abspath(folder / Path(name).expanduser())


def loader(name: str, handed_over: Callable[..., Any] | None = None) -> Callable[[], Any]:
    """Called beside the env, it gives the controller."""
    if name == FROM_PYTHON:
        if handed_over is None:
            raise UsageError("this run's baseline came from Python: pass it to `train` again")
        return lambda: handed_over
    return functools.partial(making.named if is_code(name) else load_policy, name)
