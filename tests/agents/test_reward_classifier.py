import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from simple_rl.agents.reward_classifier import RewardClasses
from simple_rl.run.settings import SimPLe
from simple_rl.run.state import reward_loop
from simple_rl.spaces.codec import Codecs
from simple_rl.trainer.devices import key_at
from simple_rl.trainer.slices import Ramp
from tests.support import episode, replay_of, trained

CODECS = Codecs.of(spaces.Box(-9, 9, ()), spaces.Box(-1, 1, (1,)))


def support(**settings):
    return RewardClasses(**settings).create(CODECS.layouts, np.random.default_rng(0)).support


def paid(support):
    return support.values[support.seen > 0].tolist()


def test_a_class_keeps_its_place_as_new_rewards_are_seen():
    first = support().extended(np.float32([0, 5, 0]))
    assert paid(first.extended(np.float32([0, 5, -2.5]))) == [0, 5, -2.5]


def test_too_many_rewards_give_classes_among_them_that_span_them():
    rewards = np.random.default_rng(0).normal(size=99).astype(np.float32)
    classes = support(most=5).extended(rewards[:3]).extended(rewards)
    assert paid(classes) == np.sort(rewards)[[0, 24, 49, 73, 98]].tolist()
    np.testing.assert_allclose(classes.two_hot(rewards) @ classes.values, rewards, atol=1e-6)


def test_a_stated_range_pays_its_whole_numbers_beside_real_rewards():
    classes = support(range=(-3, 4)).within(np.float32([0, 1.25, 9]))
    assert paid(classes) == [0, 1, 2, 4]
    shares = classes.two_hot(jnp.array([1.25, 0, 9, -7]))[:, 3:]
    expected = [[0, 0.75, 0.25, 0, 0], [1, 0, 0, 0, 0], [0, 0, 0, 0, 1], [1, 0, 0, 0, 0]]
    np.testing.assert_allclose(shares, expected)


@pytest.mark.parametrize("bounds", [(1, 1), (2, -2), (0, 64)])
def test_a_range_that_cannot_be_classes_is_refused(bounds):
    with pytest.raises(ValueError, match="range must rise"):
        RewardClasses(bounds)


def test_dreams_pay_a_gamble_at_its_odds_and_never_its_mean():
    """A step that lands above 0 pays 10 one time in four and else -1. Below 0 it pays nothing."""
    generator = np.random.default_rng(0)
    places = generator.choice([-1.0, 1.0], 2001)
    rewards = (places[1:] > 0) * np.where(np.arange(2000) % 4, -1, 10)
    replay = replay_of(CODECS, [episode(places, np.zeros((2000, 1)), rewards)])
    model = RewardClasses(width=16).create(CODECS.layouts, generator)
    model = model.adapted(replay.statistics(), np.float32(rewards))
    model = trained(reward_loop(SimPLe()), model, replay.buffer(), 600, Ramp(0, 600, 3, 0.1))
    ones = jnp.ones((2000, 1))
    above, below = (np.asarray(model(ones, 0 * ones, x * ones, key_at(0))) for x in (1, -1))
    assert {*above, *below} == {-1, 0, 10}
    assert (above == 10).mean() == pytest.approx(0.25, abs=0.05)
    assert (below == 0).mean() > 0.98
    slope = jax.grad(lambda x: model(ones, 0 * ones, x * ones, key_at(0)).mean())(0.0)
    assert slope > 0
