import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from simple_rl import UsageError
from simple_rl.models.model import Prediction, WorldModel
from simple_rl.models.rules import Rules
from simple_rl.policies.architectures import MLPPolicy
from simple_rl.run.settings import Dreams, SimPLe
from simple_rl.spaces.codec import Codecs
from simple_rl.trainer.devices import key_at
from tests.support import episode, replay_of

CODECS = Codecs.of(spaces.Box(0, 99, ()), spaces.Box(10, 20, (1,)))


class Counting(WorldModel):
    """Counts up, pays 1, and ends at 6."""

    def loss(self, batch, keys):
        raise NotImplementedError

    def step(self, state, action, key):
        count, ones = state.observations[:, -1] + 1, jnp.ones(len(action))
        prediction = Prediction(count, ones, count[:, 0] >= 6, {"disagreement": ones / 4})
        return state.then(action, count), prediction


def short(dreamer, learned, policy, iteration=0):
    return dreamer.rollout(learned, iteration, policy, key_at(0))


def whole(dreamer, learned, policy, length):
    return whole_episodes(dreamer.world, dreamer.sampling, 5, learned, policy, 0, length)


def dreamed(function=short, *arguments, **options):
    settings = SimPLe(
        policy=MLPPolicy(4, 1), **{"dreams": Dreams(400, 8, curiosity=0, penalty=0), **options}
    )
    recorded = episode(np.arange(5), np.full((4, 1), 15), rewards=[2, -2, 2, -2])
    policy = settings.policy.create(CODECS.layouts, np.random.default_rng(0))
    arrays = Learned(Counting(), replay_of(CODECS, [recorded]).buffer()), policy
    dreamer = Dreamer.of(settings, CODECS)
    return jax.device_get(jax.jit(lambda: function(dreamer, *jax.device_put(arrays), *arguments))())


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
