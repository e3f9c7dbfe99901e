import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium import spaces

from simple_rl.agents import counterfactual
from simple_rl.data.batches import History
from simple_rl.data.tracking import Track, find_tracks
from simple_rl.models.narx import NARX
from simple_rl.models.simulator import Simulator
from simple_rl.nets.lags import asinh
from simple_rl.policies.distributions import Noise
from simple_rl.policies.incremental import IncrementalPolicy
from simple_rl.spaces.codec import Codecs
from tests.support import episode, replay_of

CODECS = Codecs.of(spaces.Box(-9, 9, (1,)), spaces.Box(-1, 1, (1,)))


@pytest.fixture(scope="module")
def world():
    """Of `y' = 0.9 y + 0.3 u + noise`, under feedback that all but hides the action's effect."""
    generator, readings, actions = np.random.default_rng(0), [0.0], []
    for _ in range(2000):
        actions.append(-readings[-1] + generator.choice([-0.06, 0.06]))
        readings.append(0.9 * readings[-1] + 0.3 * actions[-1] + generator.normal(0, 0.05))
    replay = replay_of(CODECS, [episode(*(np.float32(x)[:, None] for x in (readings, actions)))])
    settings = NARX(members=2, held_out_members=0, width=4)
    model = settings.create(CODECS.layouts, generator).adapted(replay.statistics())
    buffer = jax.device_put(replay.buffer())
    return Simulator(model.fitted(buffer), buffer, settings.history, layout=CODECS.layouts[0])


def replayed(world, shift):
    rows = jnp.array([100, 700, 1990, 0])
    real = counterfactual.real_steps(world, rows, 12, jax.random.key(0))

    def step(dream, real):
        return counterfactual.replayed_step(world, dream, real.action + shift, real)

    return rows, jax.lax.scan(step, world.at(rows), real)[1]


def test_under_the_real_actions_a_counterfactual_dream_is_the_real_episode(world):
    rows, (seen, _, ended, _) = jax.jit(replayed)(world, 0.0)
    real = world.buffer.table.observations[rows + np.arange(1, 11)[:, None]]
    np.testing.assert_allclose(seen[:10], real, atol=1e-5)
    assert ended.argmax(0).tolist() == [0, 0, 9, 0]


def test_the_effect_of_an_action_is_found_under_feedback(world):
    moved, still = (jax.jit(replayed)(world, shift)[1].observation for shift in (0.05, 0.0))
    expected = 0.05 * 3 * (1 - 0.9 ** np.arange(1, 6))
    np.testing.assert_allclose((moved - still)[:5, :2].mean((1, 2)), expected, rtol=0.25)


@pytest.mark.parametrize("wall", [0.0, 0.3])
def test_a_slow_mode_is_found_only_where_there_is_one(wall):
    """A room beside a wall that takes 100 rows to follow it, under a thermostat."""
    generator, readings, actions, stored = np.random.default_rng(0), [0.0], [], 0.0
    setpoints = generator.normal(0, 0.5, 30)
    for row in range(4000):
        setpoint = setpoints[row // 150]
        actions.append(0.5 * (setpoint - readings[-1]) + generator.normal(0, 0.03))
        stored += (readings[-1] - stored) / 100
        upset = generator.normal(0, 0.05)
        readings.append(0.5 * readings[-1] + wall * stored + actions[-1] + upset)
    replay = replay_of(CODECS, [episode(*(np.float32(x)[:, None] for x in (readings, actions)))])
    model = NARX(1, 0, width=2, history=256).create(CODECS.layouts, generator)
    model = model.adapted(replay.statistics()).fitted(buffer := jax.device_put(replay.buffer()))
    assert model.predictors.fit.slow == bool(wall)

    history = buffer.table.history(jnp.array([2000, 2000]), 256)
    unknown = np.zeros((2, 600, 1), np.float32)
    steps = unknown + np.float32([[[0]], [[0.1]]])
    still, moved = model.forecast(history, steps, unknown, CODECS.layouts[0], None, 1).mean
    assert (moved - still)[-1] == pytest.approx(0.1 / (0.5 - wall), rel=0.2)


def test_a_policy_whose_own_loop_is_unstable_has_a_bounded_gradient():
    """Each move is -3 times the last, so without a clip the slope would be about 3 ** 30."""
    policy = IncrementalPolicy(2, 3).create(CODECS.layouts, np.random.default_rng(0))
    weight = np.zeros_like(policy.network.linear.weight)
    weight[-2, 0] = -10
    policy = eqx.tree_at(lambda x: x.network.linear.weight, policy, weight)

    def last(first):
        def step(history, _):
            action = policy.decide(history, Noise.none(policy.layout, 1)).action
            return history.then(action, history.observation), action.sum()

        start = History(jnp.zeros((1, 3, 1)), jnp.array([[[1.0], [2.0]]]) * first)
        return jax.lax.scan(step, start, length=30)[1][-1]

    policy = eqx.tree_at(lambda x: x.network.head, policy, replace_fn=optax.tree.zeros_like)
    assert abs(last(1e-6)) > 0.01
    assert 0 < abs(jax.grad(last)(1e-20)) < 1e4


def test_the_errors_that_the_reward_counts_are_found():
    generator = np.random.default_rng(0)
    readings = generator.normal(size=(1000, 6))
    readings[:, 1] = 300 + 20 * readings[:, 1]
    readings[:, 4] = readings[:, 1] + generator.normal(0, 0.01, 1000)
    rewards = -100 * abs(readings[:, 1] - readings[:, 4]) - abs(readings[:, 2]) + readings[:, 5]
    layout = Codecs.of(spaces.Box(-9, 9, (6,)), spaces.Discrete(2)).observation.layout
    assert {*find_tracks(readings, rewards, layout)} == {Track(1, 4), Track(2, None)}
    assert find_tracks(readings, generator.normal(size=1000), layout) == []


def test_asinh_and_its_slope():
    x = jnp.array([-1e6, -2, 0, 1e-2, 30])
    np.testing.assert_allclose(asinh(x), np.arcsinh(x), rtol=1e-4)
    np.testing.assert_allclose(jax.vmap(jax.grad(asinh))(x), (1 + x**2) ** -0.5, rtol=1e-4)
