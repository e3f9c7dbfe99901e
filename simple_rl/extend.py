"""The public interface for world models, learners and supervised tasks of one's own."""

from simple_rl.data.batches import Batch, History
from simple_rl.learners.learner import (
    Agent,
    Algorithm,
    Experience,
    Learner,
    descend,
    minibatch_task,
)
from simple_rl.learners.rollouts import Rollout
from simple_rl.process.errors import UsageError
from simple_rl.training.loop import Loop
from simple_rl.training.memory import recomputed
from simple_rl.training.slices import Clock
from simple_rl.training.tasks import EvalTask, Frozen, Optimizer, Task, Weighted, mask_id
from simple_rl.training.warm_start import warm_start
from simple_rl.world.model import ModelSettings, Prediction, WorldModel

__all__ = [
    "Agent",
    "Algorithm",
    "Batch",
    "Clock",
    "EvalTask",
    "Experience",
    "Frozen",
    "History",
    "Learner",
    "Loop",
    "ModelSettings",
    "Optimizer",
    "Prediction",
    "Rollout",
    "Task",
    "UsageError",
    "Weighted",
    "WorldModel",
    "descend",
    "mask_id",
    "minibatch_task",
    "recomputed",
    "warm_start",
]
