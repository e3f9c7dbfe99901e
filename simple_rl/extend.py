"""The public interface for world models, learners and supervised tasks of one's own."""

from simple_rl.agents.algorithm import Agent, Algorithm, Experience
from simple_rl.agents.on_policy import Learner, Rollout, descend, minibatch_task
from simple_rl.agents.value_tasks import Targets, WithTarget, policy_task, value_task
from simple_rl.config.binding import part
from simple_rl.core.errors import UsageError
from simple_rl.data.batches import Batch, Buffer, History
from simple_rl.data.statistics import Statistics
from simple_rl.models.model import HasMembers, HasTrunk, ModelSettings, Prediction, WorldModel
from simple_rl.policies.actor_critic import ActorCritic
from simple_rl.policies.distributions import Actions, Noise, Sampling
from simple_rl.policies.policy import Policy
from simple_rl.spaces.layouts import Layout, Layouts
from simple_rl.trainer.loop import Loop
from simple_rl.trainer.remat import recomputed
from simple_rl.trainer.slices import Clock
from simple_rl.trainer.tasks import EvalTask, Frozen, Optimizer, Task, Weighted, mask_id
from simple_rl.trainer.warm_start import warm_start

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
