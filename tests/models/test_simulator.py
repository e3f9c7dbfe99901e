import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from simple_rl import UsageError
from simple_rl.agents.rollout import ClosedLoop, rollout
from simple_rl.models.model import Prediction, WorldModel
from simple_rl.models.rules import Rules
from simple_rl.models.simulator import Simulator
from simple_rl.policies.architectures import MLPPolicy
from simple_rl.policies.distributions import Noise, Sampling
from simple_rl.run.imagination import dreamed_return
from simple_rl.run.settings import Dreams, SimPLe
from simple_rl.spaces.codec import Codecs
from simple_rl.trainer.devices import key_at
from tests.support import episode, imagined, replay_of

CODECS = Codecs.of(spaces.Box(0, 99, ()), spaces.Box(10, 20, (1,)))


class Counting(WorldModel):
    """Counts up, pays 1, and ends at 6."""

    def loss(self, batch, keys):
        raise NotImplementedError

    def step(self, state, action, key):
        count, ones = state.observations[:, -1] + 1, jnp.ones(len(action))
        prediction = Prediction(count, ones, count[:, 0] >= 6, {"disagreement": ones / 4})
        return state.then(action, count), prediction


def short(settings, simulator, policy, iteration=0):
    return imagined(simulator, policy, settings.dreams, iteration, settings.offline)


def whole(settings, simulator, policy, length):
    return dreamed_return(Sampling(), 5, simulator, policy, 0, length)


def dreamed(function=short, *arguments, **options):
    settings = SimPLe(**{"dreams": Dreams(400, 8, curiosity=0, penalty=0), **options})
    recorded = episode(np.arange(5), np.full((4, 1), 15), rewards=[2, -2, 2, -2])
    policy = MLPPolicy(4, 1).create(CODECS.layouts, np.random.default_rng(0))
    buffer = replay_of(CODECS, [recorded]).buffer()
    arrays = jax.device_put((Simulator(Counting(), buffer, rules=settings.rules(CODECS)), policy))
    return jax.device_get(jax.jit(lambda: function(settings, *arrays, *arguments))())


def test_dreams_start_and_restart_from_real_states_or_beginnings():
    rollout = dreamed(dreams=Dreams(400, 8, from_beginnings=0.6, curiosity=0, penalty=0))
    states, ended = rollout.histories.observations[..., 0, 0], rollout.outcomes.terminated[:-1]
    assert (states[1:] == states[:-1] + 1)[~ended].all()
    starts = np.concatenate([states[0], states[1:][ended]]).astype(int)
    np.testing.assert_allclose(np.bincount(starts) / len(starts), [0.7, 0.1, 0.1, 0.1], atol=0.05)
    assert (rollout.outcomes.rewards == 1).all()


def test_known_rules_replace_learned_ones_in_the_envs_own_units():
    rollout = dreamed(
        reward_fn=lambda observation, action, following: 100 * following + action[0],
        done_fn=lambda observation, action, following: observation == 2,
    )
    states, actions = rollout.histories.observations[..., 0, 0], rollout.actions[..., 0]
    expected = 100 * (states + 1) + 15 + 5 * actions.clip(-1, 1)
    np.testing.assert_allclose(rollout.outcomes.rewards, expected, rtol=1e-6)
    assert (rollout.outcomes.terminated == (states == 2)).all()


def test_a_rule_that_jax_cannot_trace_is_refused():
    with pytest.raises(UsageError, match=r"SimPLe\.done_fn .* TracerBoolConversionError"):
        Rules(CODECS, done_fn=lambda x, action, y: 1 if x > 0 else 0).check()


def test_offline_dreams_pay_less_where_the_ensemble_disagrees():
    assert (
        dreamed(real_steps_per_epoch=0, dreams=Dreams(4, 1, penalty=1)).outcomes.rewards
        == 1 - 2 * 0.25
    ).all()


def test_curiosity_halves_with_each_epoch():
    dreams = Dreams(4, 1, iterations=10, penalty=0.5, curiosity=8)
    rewards = dreamed(short, 25, dreams=dreams).outcomes.rewards
    assert (rewards == 1 + (8 / 4 - 0.5) * 2 * 0.25).all()


@pytest.mark.parametrize(("length", "expected"), [(4, 4), (50, 6)])
def test_the_dreamed_return_is_that_of_whole_episodes(length, expected):
    assert dreamed(whole, length) == expected


def test_a_known_reward_is_clipped_as_a_learned_one_is():
    rollout = dreamed(reward_fn=lambda before, action, after: 4 * after - 9, reward_clip=2.0)
    assert set(rollout.outcomes.rewards.ravel().tolist()) == {-2, -1, 2}


def test_a_dream_begins_from_a_history_that_is_masked_as_in_training():
    """Whether that is a row's own, or the unmasked one that SAC keeps for its policy."""
    buffer = replay_of(CODECS, [episode(np.arange(5), np.full((4, 1), 20))]).buffer()
    world = jax.device_put(Simulator(Counting(), buffer, frames=3, masked=True))
    rows, table = jnp.arange(3), world.buffer.table
    expected = [[np.nan, np.nan], [np.nan, 1], [1, 1]]
    np.testing.assert_equal(
        np.array(table.batch(rows, 3, masked=True).history.actions[..., 0]), expected
    )
    for history in (None, table.history(rows, 4)):
        np.testing.assert_equal(np.array(world.at(rows, history).model.actions[..., 0]), expected)


def test_a_rollout_and_a_forecast_both_write_in_what_is_given():
    class Adding(WorldModel):
        """Adds the second dimension to the first, and gets the second wrong."""

        def loss(self, batch, keys):
            raise NotImplementedError

        def step(self, state, action, key):
            seen = state.observation @ jnp.float32([[1, 0], [1, 0]])
            return state.then(action, seen), Prediction(seen, seen[:, 0], seen[:, 0] < 0, {})

    codecs = Codecs.of(spaces.Box(0, 99, (2,)), spaces.Discrete(2), given=[1])
    buffer = replay_of(codecs, [episode([[0, 1], [0, 2], [0, 4], [0, 8]])]).buffer()
    world = jax.device_put(Simulator(Adding(), buffer, layout=codecs.observation.layout))
    policy, rows = (
        MLPPolicy(4, 1).create(codecs.layouts, np.random.default_rng(0)),
        jnp.zeros(1, int),
    )
    start, noise = ClosedLoop.at(world, policy, rows), Noise.none(policy.layout, 4, 1)
    _, steps = rollout(policy, world.step, start, noise, jax.random.split(key_at(0), 4))
    expected = [[1, 2], [3, 4], [7, 8], [15, 8]]  # Past the episode's end it stands still.
    assert steps.predictions.observation[:, 0].tolist() == expected
    real = world.buffer.table.batch(rows, 1, 4)
    found = world.forecast(real.history, real.actions, real.observations, key_at(0), 2)
    assert found.mean[0].tolist() == expected
