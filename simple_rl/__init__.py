"""Model-based reinforcement learning. The names here are the public interface.

They load on first use, so that importing the package does not import JAX.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from simple_rl.analysis.model_env import load_world
    from simple_rl.analysis.prediction import load_model
    from simple_rl.analysis.recorded import load_episodes
    from simple_rl.api import train
    from simple_rl.core.errors import Error, Interrupted, UsageError
    from simple_rl.policies.saved import load_policy
    from simple_rl.storage.checkpoints import Checkpoints
    from simple_rl.storage.restarter import Restarter

# Or each process would take 75% of a GPU, which the learner may share with envs and evaluation.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

__all__ = [
    "Checkpoints",
    "Error",
    "Interrupted",
    "Restarter",
    "UsageError",
    "load_episodes",
    "load_model",
    "load_policy",
    "load_world",
    "train",
]

_MODULES = {
    "Checkpoints": "storage.checkpoints",
    "Error": "core.errors",
    "Interrupted": "core.errors",
    "Restarter": "storage.restarter",
    "UsageError": "core.errors",
    "load_episodes": "analysis.recorded",
    "load_model": "analysis.prediction",
    "load_policy": "policies.saved",
    "load_world": "analysis.model_env",
    "train": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'simple_rl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"simple_rl.{_MODULES[name]}"), name)
