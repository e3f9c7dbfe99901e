"""The learner's snapshot for the collector: the behaviour policy of an epoch."""

from simple_rl.agents.algorithm import Agent
from simple_rl.envs.stepping import Behavior, random_behavior
from simple_rl.policies import acting
from simple_rl.run.dataset import Dataset
from simple_rl.run.mode import Epoch


def behavior(data: Dataset, agent: Agent, epoch: Epoch) -> Behavior:
    settings, (observation, action) = data.settings, data.codecs.layouts
    untrained = epoch.number == 0 and not (settings.cloning.steps or settings.on_policy_in(0))
    # A policy that has seen no informative reward has blind spots, which chance does not share.
    patience = settings.fruitless_steps
    stuck = patience is not None and data.replay.steps >= patience and data.buffer.evidence == 0
    if untrained or (stuck and epoch.number and epoch.number % 2 == 0):
        # Among discrete states nothing has inertia, and holding only narrows what is tried.
        moves = observation.reals or observation.frame
        return random_behavior(action, settings.longest_hold if moves else 1)
    policy = settings.learner.explorer(agent)
    return acting.behavior(policy, settings.collection_sampling, settings.noise_hold)
