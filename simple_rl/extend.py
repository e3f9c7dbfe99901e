"""The public interface for world models, learners and supervised tasks of one's own."""

from simple_rl.config.binding import part
from simple_rl.data.batches import Batch, Buffer, History
from simple_rl.data.replay import Statistics
from simple_rl.envs.layouts import Layout, Layouts
from simple_rl.learners.learner import (
    Agent,
    Algorithm,
    Experience,
    Learner,
    descend,
    minibatch_task,
)
from simple_rl.learners.rollouts import Rollout
from simple_rl.learners.value_tasks import Targets, WithTarget, policy_task, value_task
from simple_rl.policies.distributions import Actions, Noise, Sampling
from simple_rl.policies.policy import ActorCritic, Policy
from simple_rl.process.errors import UsageError
from simple_rl.training.loop import Loop
from simple_rl.training.memory import recomputed
from simple_rl.training.slices import Clock
from simple_rl.training.tasks import EvalTask, Frozen, Optimizer, Task, Weighted, mask_id
from simple_rl.training.warm_start import warm_start
from simple_rl.world.model import HasMembers, HasTrunk, ModelSettings, Prediction, WorldModel

__all__ = [
    "Actions",
    "ActorCritic",
    "Agent",
    "Algorithm",
    "Batch",
    "Buffer",
    "Clock",
    "EvalTask",
    "Experience",
    "Frozen",
    "HasMembers",
    "HasTrunk",
    "History",
    "Layout",
    "Layouts",
    "Learner",
    "Loop",
    "ModelSettings",
    "Noise",
    "Optimizer",
    "Policy",
    "Prediction",
    "Rollout",
    "Sampling",
    "Statistics",
    "Targets",
    "Task",
    "UsageError",
    "Weighted",
    "WithTarget",
    "WorldModel",
    "descend",
    "mask_id",
    "minibatch_task",
    "part",
    "policy_task",
    "recomputed",
    "value_task",
    "warm_start",
]
