import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from scipy import special, stats

from simple_rl.agents import returns
from simple_rl.agents.ppo import clipped_loss
from simple_rl.data.batches import History
from simple_rl.data.statistics import Statistics, Summary
from simple_rl.nets.layers import Linear, by_dimension
from simple_rl.policies.architectures import MLPPolicy
from simple_rl.policies.distributions import Actions, Sampling
from simple_rl.policies.values import BucketHead, ValueHead
from simple_rl.spaces.codec import Codecs
from simple_rl.spaces.layouts import Layout


def test_advantages_on_paper():
    outcomes = returns.Outcomes(
        rewards=jnp.array([1.0, 2, 3, 4]),
        terminated=jnp.array([False, True, False, False]),
        truncated=jnp.array([False, False, True, False]),
    )
    values, next_values = jnp.array([1.0, 2, 1, 2]), jnp.array([2.0, 50, 10, 6])
    # The errors are 1, 0 (nothing follows a termination), 7 and 5; only step 0 sees a later one.
    assert returns.advantages(outcomes, values, next_values, 0.5, 0.5).tolist() == [1, 0, 7, 5]


@pytest.mark.parametrize("decay", [0.0, 0.7, 1.0])
def test_advantages_are_the_weighted_sum_that_defines_them(decay):
    random = np.random.default_rng(0)
    rewards, values, next_values = random.normal(size=(3, 40))
    terminated, truncated = random.random((2, 40)) < 0.15
    expected = np.zeros(40)
    for start in range(40):
        for t in range(start, 40):
            error = rewards[t] + 0.9 * next_values[t] * (not terminated[t]) - values[t]
            expected[start] += (0.9 * decay) ** (t - start) * error
            if terminated[t] or truncated[t]:
                break
    outcomes = returns.Outcomes(rewards, terminated, truncated)
    found = jax.jit(returns.advantages)(outcomes, values, next_values, 0.9, decay)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_clipped_loss():
    ratios, advantages = jnp.array([1.5, 1.5, 0.5, 0.5, 1.1]), jnp.array([2.0, -2, 2, -2, 1])
    assert clipped_loss(ratios, advantages, 0.2).tolist() == pytest.approx([-2.4, 3, -1, 1.6, -1.1])


def test_explained_variance():
    targets = jnp.array([0.0, 2, 4, 6])
    assert returns.explained_variance(targets / 2, targets) == pytest.approx(0.75)
    assert returns.explained_variance(targets, jnp.ones(4)) == 0


LOGITS = np.float32([0.5, -1, 2, 0, 1])
MIXED = Layout((-1, -1), (1, 1), (2, 3))


def mixed_actions(batch=()):
    mean, logits = (np.broadcast_to(x, (*batch, len(x))) for x in (np.float32([0.2, -0.9]), LOGITS))
    return Actions(mean, np.log(np.float32([0.5, 2])), by_dimension(MIXED, logits))


def test_log_probability_and_entropy_agree_with_scipy():
    gaussian = stats.norm([0.2, -0.9], [0.5, 2])
    first, second = special.softmax(LOGITS[:2]), special.softmax(LOGITS[2:])
    expected = gaussian.logpdf([1.5, 0]).sum() + np.log(first[1] * second[2])
    entropy = gaussian.entropy().sum() + stats.entropy(first) + stats.entropy(second)
    barrier = -np.log(first).mean() - np.log(second).mean()
    found = jax.jit(
        lambda x: (x.log_probability(jnp.array([1.5, 0, 1, 2])), x.entropy(), x.barrier())
    )
    assert found(mixed_actions()) == pytest.approx((expected, entropy, barrier), rel=1e-5)


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_samples_follow_the_distribution_at_its_temperature(temperature):
    sample = jax.jit(lambda x: x.sample(jax.random.key(0), Sampling(temperature)))
    drawn = np.asarray(sample(mixed_actions((20_000,))))
    np.testing.assert_allclose(drawn[:, :2].std(0), temperature * np.array([0.5, 2]), rtol=0.03)
    assert drawn[:, 2].max() == 1
    shares = np.bincount(drawn[:, 3].astype(int)) / len(drawn)
    np.testing.assert_allclose(shares, special.softmax(LOGITS[2:] / temperature), atol=0.015)


def test_an_unclipped_action_is_distributed_as_the_lost_one():
    @jax.jit
    def both(actions):
        drawn = actions.sample(jax.random.key(0), Sampling())
        return actions.clip(drawn), actions.unclip(actions.clip(drawn), jax.random.key(1))

    clipped, restored = both(mixed_actions((5000,)))
    assert np.abs(clipped[:, :2]).max() == 1
    assert stats.kstest(restored[:, 1], stats.norm(-0.9, 2).cdf).pvalue > 0.01


def test_a_new_value_scale_keeps_the_values():
    head = ValueHead(Linear(jnp.array([[2.0]]), jnp.array([1.0])), ValueHead.create(1).scale)
    rescaled = head.adapted(jnp.full(3, 3e6))
    assert rescaled.scale.value == pytest.approx(1e6)
    assert rescaled(jnp.array([[3.0]])).item() == pytest.approx(7)


def test_new_normalisers_keep_what_a_trained_policy_computes():
    random = np.random.default_rng(0)
    layouts = Codecs.of(spaces.Box(-99, 99, (2,)), spaces.Discrete(2)).layouts

    def statistics(mean, deviation):
        return Statistics(*[Summary.of(random.normal(mean, deviation, (99, 2)))] * 4)

    before = MLPPolicy(frames=2).torso(layouts, random).adapted(statistics(1, 2), trained=False)
    after = before.adapted(statistics(-3, 7), trained=True)
    history = History(random.normal(size=(5, 2, 2)), np.ones((5, 1, 1)))
    assert after.normalizer.scale.min() > 5
    np.testing.assert_allclose(after(history), before(history), atol=1e-5)


def test_a_distribution_of_values_on_paper():
    masses, nothing = np.array([0.5, 0.3, 0.2]), jnp.zeros((1, 1))  # Of -2, 0 and 2.
    head = BucketHead(Linear(jnp.zeros((1, 3)), jnp.log(masses)), spacing=2.0, threshold=0.6)
    assert head(nothing)[0] == pytest.approx(-1 + 0.4)
    assert head.optimistic(nothing)[0] == pytest.approx((0.2 * 0 + 0.2 * 2) / 0.4)
    between, beyond = head.loss(jnp.zeros((2, 1)), jnp.array([0.5, -9]))
    assert between == pytest.approx(-0.75 * np.log(0.3) - 0.25 * np.log(0.2))
    assert beyond == pytest.approx(-np.log(0.5))


def test_straying_counts_the_wrong_noise_and_means_beyond_the_bounds():
    actions = Actions(np.array([[0.9, -1.0], [3.0, 0.0]]), np.log([0.5, 0.5 * np.e]), np.zeros(0))
    assert actions.noise_penalty(0.5).tolist() == pytest.approx([1, 1 + 0.1 * 2**2])
