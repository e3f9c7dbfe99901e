"""The mode that screens a candidate: it may act only if held-out models find it no worse.

They dream it from the baseline's own states, so the real rewards that followed are the reference.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from simple_rl.agents import counterfactual
from simple_rl.agents.rollout import ClosedLoop, alive, rollout
from simple_rl.core import seeds
from simple_rl.models.model import HasResiduals
from simple_rl.models.simulator import Simulator
from simple_rl.policies.distributions import Noise
from simple_rl.policies.policy import Policy
from simple_rl.run.mode import Epoch, LearnerMode, Span, Work
from simple_rl.run.state import State
from simple_rl.run.supervisor import Envelope
from simple_rl.spaces.layouts import vector_of
from simple_rl.storage.metrics import Row
from simple_rl.trainer import devices
from simple_rl.trainer.compiling import compiled

# Dreams for each member, and their steps. Without the real residuals, a long dream drifts.
COUNTERFACTUAL, SAMPLED, OF_FRAMES = (48, 128), (48, 24), (8, 8)
TOLERANCE = 0.1  # The loss that counts as no worse, in standard deviations of the reward.
MOST_OUTSIDE = 0.05  # Of the dreamed steps, past the envelope.


class Screen(LearnerMode):
    name = "screening"

    def steps(self, epoch: Epoch) -> int:
        return int(bool(self.settings.baseline.controller))

    def work(self, state: State, span: Span) -> Work:
        yield state, span.last, {}

    def finish(self, state: State, span: Span) -> Row:
        world, settings = self.data.simulator(*state.world), self.settings
        envelope = self.data.summary.envelope.widened(settings.baseline.margin)
        seed = np.uint32(seeds.derive(settings.seed, self.name, span.epoch.number))
        arrays = devices.replicate((world, state.agent.policy, envelope))
        gains, outside = devices.gathered(compiled(self.name, _dreamed)(*arrays, seed))
        errors = gains.std(0) / np.sqrt(len(gains))
        tolerance = TOLERANCE * self.data.replay.expert_rewards.std()
        cleared = (gains.mean(0) - errors).min() >= -tolerance and outside <= MOST_OUTSIDE
        return {
            "expected_gain": float(np.nan_to_num(gains.mean())),
            "outside": float(outside),
            "cleared": int(cleared),
        }


def _dreamed(
    world: Simulator, policy: Policy, envelope: Envelope, seed: Int[Array, ""]
) -> tuple[Float[Array, "dreams members"], Float[Array, ""]]:
    """The gain in reward for each step, and the share of the steps that leave the envelope."""
    world = world.for_evaluation()
    buffer, replays = world.buffer, isinstance(world.model, HasResiduals)
    count, horizon = COUNTERFACTUAL if replays else OF_FRAMES if world.layout.frame else SAMPLED
    assert buffer.expert is not None
    rows_key, key = jax.random.split(devices.key_at(seed))
    rows = jnp.repeat(buffer.expert.draw(rows_key, count), world.members)
    start, noise = ClosedLoop.at(world, policy, rows), Noise.none(policy.layout, horizon, len(rows))
    real = counterfactual.real_steps(world, rows, horizon, key)
    step = functools.partial(counterfactual.replayed_step, world)
    _, (_, dreamed) = rollout(policy, step, start, noise, real)

    table, ahead = buffer.table, jnp.arange(horizon)[:, None]
    beside = table.shifted(rows, ahead)
    counts = jnp.cumprod((ahead < table.remaining[rows]) & table.expert[beside], axis=0)
    going = counts * alive(dreamed.terminated)
    gains = (going * dreamed.reward - counts * table.rewards[beside]).sum(0) / counts.sum(0).mean()
    outside = jnp.zeros(())
    if reals := world.layout.reals:
        inside = envelope.holds(vector_of(dreamed.observation)[..., :reals])
        outside = (going * ~inside).sum() / going.sum()
    return gains.reshape(count, -1), outside
