"""Model-based reinforcement learning. The names here are the public interface.

They load on first use, so that importing the package does not import JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from simple_rl.agents.saved import load_policy
    from simple_rl.pipeline.training import train
    from simple_rl.pipeline.world_env import load_world
    from simple_rl.run.checkpoints import Checkpoints
    from simple_rl.run.errors import Error, Interrupted, UsageError
    from simple_rl.run.restarter import Restarter

__all__ = [
    "Checkpoints",
    "Error",
    "Interrupted",
    "Restarter",
    "UsageError",
    "load_policy",
    "load_world",
    "train",
]

_MODULES = {
    "Checkpoints": "run.checkpoints",
    "Error": "run.errors",
    "Interrupted": "run.errors",
    "Restarter": "run.restarter",
    "UsageError": "run.errors",
    "load_policy": "agents.saved",
    "load_world": "pipeline.world_env",
    "train": "pipeline.training",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'simple_rl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"simple_rl.{_MODULES[name]}"), name)
