"""What the learner hands to the collector, and the behaviour policies that are made of it."""

import math
from typing import NamedTuple

from simple_rl.agents.algorithm import Agent
from simple_rl.envs.stepping import Behavior, random_behavior
from simple_rl.policies import acting
from simple_rl.policies.distributions import Sampling
from simple_rl.run.collector import Collect
from simple_rl.run.context import Run
from simple_rl.run.dataset import Summary
from simple_rl.run.supervisor import Supervisor

EVALUATION_MARGIN = 2  # Times `Baseline.margin`. There, a takeover costs a policy its verdict.


class Snapshot(NamedTuple):
    agent: Agent
    data: Summary
    learned: bool  # Whether the agent has, from the run's own steps.
    cleared: bool  # Whether it has passed its screening.

    @classmethod
    def of(cls, run: Run, agent: Agent, data: Summary) -> "Snapshot":
        counters = run.files.counters
        learned = counters.epoch > counters.skipped_epochs or bool(
            {*counters.modes_done} - {"collect"}
        )
        return cls(agent, data, learned, counters.cleared)


def collection(run: Run, snapshot: Snapshot, epoch: int) -> Collect:
    """At first a simulator is reset often. A fall that cannot be undone would otherwise fill the
    data, and the policy would learn to do well where it lies, and then to fall.
    """
    settings, data = run.settings, snapshot.data
    is_early = data.steps < settings.reset_steps and data.informative_steps >= data.steps
    is_long = (
        run.time_limit or math.inf
    ) > 2 * settings.real_steps_per_epoch / settings.real_streams
    is_free = settings.env.repeatable and not settings.baseline.controller
    return Collect(run, _collecting(run, snapshot, epoch), is_early and is_long and is_free)


def _collecting(run: Run, snapshot: Snapshot, epoch: int) -> Behavior:
    settings, layouts, data = run.settings, run.codecs.layouts, snapshot.data
    if settings.baseline.controller:
        standing = run.trials.standing(epoch)
        if not (snapshot.cleared and standing.freedom):
            return Supervisor(layouts, standing.signal)
        candidate = acting.behavior(snapshot.agent.policy, Sampling(0))
        envelope = data.envelope.widened(settings.baseline.margin)
        signal = standing.signal._replace(amplitude=standing.signal.amplitude / 2)
        return Supervisor(layouts, signal, candidate, envelope, standing.freedom)
    untrained = not (snapshot.learned or settings.on_policy_in(0))
    # A policy that has seen only one reward has blind spots, which chance does not share.
    patience = settings.fruitless_steps
    stuck = patience is not None and data.steps >= patience and not data.informative_steps
    if not settings.cloning.steps and (untrained or (stuck and epoch and epoch % 2 == 0)):
        # Among discrete states nothing has inertia, and holding only narrows what is tried.
        moves = layouts.observation.reals or layouts.observation.frame
        return random_behavior(layouts.action, settings.longest_hold if moves else 1)
    policy = settings.learner.explorer(snapshot.agent)
    holds = settings.noise_hold, settings.class_noise_hold
    return acting.behavior(policy, settings.collection_sampling, *holds)


def for_evaluation(run: Run, snapshot: Snapshot, temperature: float | None) -> Behavior:
    """With no temperature, the reference: the baseline, or else random actions."""
    layouts, baseline = run.codecs.layouts, run.settings.baseline
    if temperature is None:
        return Supervisor(layouts) if baseline.controller else random_behavior(layouts.action)
    behavior = acting.behavior(snapshot.agent.policy, Sampling(temperature))
    if not baseline.controller:
        return behavior
    envelope = snapshot.data.envelope.widened(EVALUATION_MARGIN * baseline.margin)
    return Supervisor(layouts, candidate=behavior, envelope=envelope)
