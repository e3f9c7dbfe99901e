"""Its arithmetic on paper, and its learning on probes whose values are known."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from scipy import integrate, stats

from simple_rl.agents import sac
from simple_rl.agents.algorithm import Agent, Experience
from simple_rl.agents.critics import Critics, blended
from simple_rl.agents.sac import SAC, averaged
from simple_rl.agents.scales import Scales
from simple_rl.agents.soft_values import SoftValues, Starts, _is_differentiable
from simple_rl.agents.trust import Trust, trusted_returns
from simple_rl.data.batches import History
from simple_rl.data.episodes import EpisodeBatch
from simple_rl.data.replay import Replay
from simple_rl.data.split import HeldOut
from simple_rl.envs.stepping import Feedback
from simple_rl.models.model import Prediction, WorldModel
from simple_rl.models.simulator import Simulator
from simple_rl.policies.acting import behavior
from simple_rl.policies.distributions import Noise, Sampling
from simple_rl.policies.squashed import SquashedPolicy
from simple_rl.spaces.codec import Codecs
from simple_rl.trainer.devices import key_at
from simple_rl.trainer.slices import Clock
from tests.support import episode, replay_of

MIXED = Codecs.of(
    spaces.Discrete(2), spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.MultiDiscrete([2, 3])])
)


def history(states):
    return History(jnp.float32(states).reshape(-1, 1, 1), jnp.zeros((len(states), 0, 3)))


def actor(codecs=MIXED, frames=1):
    return SquashedPolicy(16, 1, frames).create(codecs.layouts, np.random.default_rng(0))


def test_the_entropies_are_those_of_the_distribution():
    noise = Noise.draw(MIXED.layouts.action, key_at(0), 40_000, Sampling())
    decision = jax.jit(lambda x: x.decide(history(np.zeros(40_000)), noise))(actor())
    wide = np.arctanh(np.float64(decision.action[:, 0]).clip(-1 + 1e-7, 1 - 1e-7))
    normal = stats.norm(wide.mean(), wide.std())
    squeeze, _ = integrate.quad(lambda x: normal.pdf(x) * np.log(1 - np.tanh(x) ** 2), -9, 9)
    expected = [normal.entropy() + squeeze, np.log(2) + np.log(3)]
    assert decision.details.entropies.mean(0).tolist() == pytest.approx(expected, abs=0.01)
    assert decision.details.probabilities[0].tolist() == pytest.approx(
        [1 / 2] * 2 + [1 / 3] * 3, abs=0.01
    )


def test_a_class_that_it_has_given_up_is_still_tried_but_never_the_likeliest():
    codecs = Codecs.of(spaces.Discrete(2), spaces.Discrete(2))
    sure = eqx.tree_at(lambda x: x.head.bias, actor(codecs), jnp.float32([30, 0]))
    past = History(jnp.zeros((20_000, 1, 1)), jnp.zeros((20_000, 0, 1)))
    shares = [
        sure.decide(past, Noise.draw(sure.layout, key_at(0), 20_000, Sampling(x))).action.mean()
        for x in (1, 0)
    ]
    assert shares == [pytest.approx(0.1 / 1.2, abs=0.005), 0]


def test_exploring_has_long_runs_of_the_likeliest_class_and_wide_ones():
    codecs = Codecs.of(spaces.Discrete(2), spaces.Discrete(2))
    leaning = eqx.tree_at(lambda x: x.head.bias, actor(codecs), jnp.float32([30, 0]))
    choose = behavior(leaning, Sampling(), class_hold=2)(seed=0)
    strays = np.reshape(
        [choose(np.zeros(1, np.float32), Feedback()) for _ in range(8000)], (80, 100)
    ).mean(1)
    assert 22 <= (strays == 0).sum() <= 42
    # The odds are 1 to 11, and their root at the doubled temperature of two stretches in three.
    expected = (1 / 12 + 2 / (1 + np.sqrt(11))) / 3
    assert strays[strays > 0].mean() == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(("hold", "class_hold"), [(8, 1), (1, 8)])
def test_continuous_and_discrete_noise_are_held_apart(hold, class_hold):
    codecs = Codecs.of(spaces.Discrete(2), spaces.Tuple([spaces.Box(-1, 1), spaces.Discrete(50)]))
    choose = behavior(actor(codecs), Sampling(), hold, class_hold)(seed=0)
    actions = [choose(np.zeros(1, np.float32), Feedback()) for _ in range(600)]
    repeated = (np.diff(actions, axis=0) == 0).mean(0)
    assert (repeated > 0.4).tolist() == [hold > 1, class_hold > 1]
    assert repeated.min() < 0.05


def test_the_mean_over_classes_is_that_of_all_their_combinations():
    critics = Critics.create(np.random.default_rng(0), 2, [8], MIXED.layouts.action)
    decision = actor().decide(
        history([1]), Noise.draw(MIXED.layouts.action, key_at(0), 1, Sampling())
    )
    probabilities = jnp.float32([[0.9, 0.1, 0.2, 0.3, 0.5]])
    decision = decision._replace(details=decision.details._replace(probabilities=probabilities))
    expected = sum(
        probabilities[0, a]
        * probabilities[0, 2 + b]
        * critics(decision.details.inputs, decision.action.at[0, 1:].set([a, b]))
        for a in range(2)
        for b in range(3)
    )
    np.testing.assert_allclose(critics.of(decision)[1], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("trust", "targets", "value"),
    [(0, [11, 17], 10), (1, [9.5, 17], 9.5), (0.5, [10.25, 17], 10.125)],
)
def test_trusted_returns_on_paper(trust, targets, value):
    rewards, values = np.array([[1.0], [2.0]]), np.array([[10.0], [20.0], [30.0]])
    found = trusted_returns(rewards, np.full((2, 1), 0.5), trust, values, values)
    assert (found[0].ravel().tolist(), found[1].item()) == (targets, value)


def trust_of(real, model, still, shuffled):
    return Trust.none().measured(real, model, np.stack([still, shuffled]), 0 * real, True).value


def test_trust_is_the_weight_that_least_squares_gives_the_model():
    effect, other, chance, error = np.random.default_rng(0).normal(size=(4, 100_000))
    nothing = 0 * effect
    assert Trust.none().value == 0
    assert trust_of(effect + 3 * chance + 7, effect, nothing, other) == pytest.approx(1, abs=0.03)
    assert trust_of(effect, nothing, nothing, nothing) == 0
    assert trust_of(effect, error, nothing, other) == pytest.approx(0, abs=0.02)
    # It knows what an action does, but overrates the drift.
    drifted = effect + 4 * chance
    [[slope], *_] = np.linalg.lstsq(drifted[:, None], effect + chance)
    assert trust_of(effect + chance, drifted, nothing, other + 4 * chance) == pytest.approx(
        slope, abs=0.01
    )


@pytest.mark.parametrize("most", [3, 5])
@pytest.mark.parametrize(
    ("actions", "targets"),
    [
        ([0, 0, 0, 0], [14 + 1.25, 14 + 1.25, 12 + 2.5, 8 + 5]),
        ([0, 0, 1, 0], [12 + 2.5, 8 + 5, 12 + 2.5, 8 + 5]),
    ],
)
def test_real_targets_stop_at_an_ending_and_bootstrap_at_a_cut_or_a_stray(actions, targets, most):
    codecs = Codecs.of(spaces.Discrete(9), spaces.Discrete(2))
    recorded = [
        episode(range(3), [0, 0], rewards=[1, 2], terminated=True),
        episode(range(5), actions, rewards=[4] * 4),
    ]
    replay = replay_of(codecs, recorded)

    class Ten:
        def of(self, decision):
            return [jnp.full((2, len(decision.action)), 10.0)] * 2

    scales = Scales(*jnp.float32([2, 0.5, 0]))
    sure = eqx.tree_at(lambda x: x.head.bias, actor(codecs), jnp.float32([30, 0]))
    values = SoftValues(sure, Ten(), scales, jnp.zeros(2), jnp.zeros(2))
    table = jax.device_put(replay.buffer().table)
    batch = jax.jit(lambda rows: values.real(table, rows, 3, most, key_at(0)))(
        replay.buffer().steps.all()
    )
    assert batch.targets.tolist() == [4, 4, *targets]


def after(steps, buffer):
    return eqx.tree_at(lambda x: x.steps.size, buffer, jnp.int32(steps))


def test_targets_begin_long_and_shorten_as_rewards_come():
    codecs = Codecs.of(spaces.Discrete(2), spaces.Discrete(2))
    buffer = replay_of(codecs, [episode([0, 1, 0], [0, 0])]).buffer()
    found = [
        SAC(steps=2, extra_steps=8)._steps(
            codecs.layouts.action, eqx.tree_at(lambda x: x.rewarded_steps, buffer, rewarded)
        )
        for rewarded in np.array([0, 1, 2, 10]) * sac.EXTRA_STEPS_HALF_LIFE
    ]
    assert found == [(10, 10), (6, 10), (4, 10), (2, 10)]


@pytest.mark.parametrize(
    ("time_limit", "terminated", "discount"),
    [
        (50, False, 0.95),
        (500, False, 0.98),
        (500, True, 0.99),
        (9000, True, 0.995),
        (150, True, 1 - 1 / 30),
        (None, False, 0.975),
        (None, True, 0.99),
    ],
)
def test_the_discount_fits_the_episodes(time_limit, terminated, discount):
    replay = Replay(
        Codecs.of(spaces.Discrete(2), spaces.Discrete(2)), 200, HeldOut(), time_limit=time_limit
    )
    replay.extend([episode(np.zeros(201, int), rewards=np.full(200, 5), terminated=terminated)])
    scales = Scales.of(after(20_000, replay.buffer()), None)
    assert (scales.discount, scales.reward, scales.pessimism) == pytest.approx(
        (discount, 0.02, 0.6 * terminated)
    )
    scales = Scales.of(after(20_000, replay.buffer()), None, classes=True)
    assert (scales.discount, scales.pessimism) == pytest.approx(
        (min(discount, 0.99), 0.6 * terminated)
    )


def test_pessimism_lowers_a_value_but_never_makes_an_ending_look_better():
    pairs = np.float32([[9, 11], [14, 6], [-3, 4], [-9, -11]]).T
    assert blended(pairs, 0.5).tolist() == [9.5, 8, 0, -10]


def test_the_horizon_grows_where_episodes_end():
    replay = Replay(MIXED, 200, HeldOut(), time_limit=9000)
    arrays = {"observations": np.zeros(3, int), "rewards": np.ones(2)}
    arrays |= {"actions/0": np.zeros((2, 1)), "actions/1": np.zeros((2, 2), int)}
    replay.extend([EpisodeBatch.one(arrays, True, False)])
    discounts = [Scales.of(after(x, replay.buffer()), None).discount for x in (2, 7000, 50_000)]
    assert 1 / (1 - np.array(discounts)) == pytest.approx([50, 125, 200], rel=1e-3)


@pytest.mark.parametrize(("iteration", "average"), [(0, 3000), (200, 300), (10**6, 2)])
def test_the_average_is_over_a_share_of_the_iterations(iteration, average):
    found = averaged(jnp.zeros(()), jnp.float32(3000), jnp.int32(iteration))
    assert found == pytest.approx((average, 3000 - average))


@pytest.mark.parametrize("rollout_epsilon", [0, 0.6])
def test_an_epsilon_greedy_dream_tries_the_classes_that_the_policy_has_given_up(rollout_epsilon):
    policy = SquashedPolicy(16, 1, epsilon=0).create(MIXED.layouts, np.random.default_rng(0))
    sure = eqx.tree_at(lambda x: x.head.bias, policy, jnp.float32([0, 0, 30, 0, 30, 0, 0]))
    buffer, learner = (
        jax.device_put(logged(1)),
        SAC(dreams=4000, horizon=1, rollout_epsilon=rollout_epsilon),
    )
    critics = learner.first_networks(sure, MIXED.layouts, np.random.default_rng(0))
    values = SoftValues(sure, critics, Scales.of(buffer, 0.5), jnp.zeros(2), jnp.zeros(2))
    experience = Experience(buffer, Simulator(Known(jnp.ones(())), buffer, 1), None)
    memory = learner.first_memory(sure, critics)
    _, acted = jax.jit(lambda key: learner._actor_loss(values, experience, memory, key))(key_at(0))
    others = (acted.expansion.batch.actions[:, 1:] != 0).mean(0)
    assert others.tolist() == pytest.approx(
        [rollout_epsilon / 2, rollout_epsilon * 2 / 3], abs=0.03
    )


def paid(state, action):
    """The best action in state 0 is (-0.5, 0, 2), and in state 1 it is (0.5, 1, 2)."""
    return -((action[:, 0] - state + 0.5) ** 2) + (action[:, 1] == state) + (action[:, 2] == 2) / 2


class Known(WorldModel):
    """Each state lasts. A `factor` other than 1 makes it lie about the rewards."""

    factor: jax.Array

    def loss(self, batch, keys):
        raise NotImplementedError

    def step(self, state, action, key):
        reward = self.factor * paid(state.observation[:, 0], action)
        return state, Prediction(state.observation, reward, jnp.zeros(len(action), bool), {})


def logged(scale):
    generator, replay = np.random.default_rng(0), Replay(MIXED, 1000, HeldOut())
    for state in (0, 1) * 10:
        flat = np.array([MIXED.layouts.action.uniform(generator) for _ in range(50)])
        arrays = {"observations": np.full(51, state), "rewards": scale * paid(state, flat)}
        arrays |= {"actions/0": flat[:, :1], "actions/1": flat[:, 1:].astype(int)}
        replay.extend([EpisodeBatch.one(arrays, False, True)], initial=True)
    return replay.buffer()


@jax.jit
def learned(buffer, model):
    learner = SAC(discount=0.5, width=32, batch_size=32, dreams=8, steps=1, entropy=-1)
    policy, world = actor(), model and Simulator(model, buffer, 1)
    critics = learner.first_networks(policy, MIXED.layouts, np.random.default_rng(0))

    def iterate(agent, number):
        clock = Clock(key_at(0, number), number, 1 - number / 1600)
        return learner.learn_from(agent, Experience(buffer, world, None), clock)

    def epoch(agent, numbers):
        if world:
            rows = buffer.steps.draw(key_at(1, numbers[0]), 256)
            trust = learner._measured_trust(agent, world, rows, numbers[0])
            agent = agent._replace(memory=agent.memory._replace(trust=trust))
        return jax.lax.scan(iterate, agent, numbers)

    first = Agent(policy, learner.first_memory(policy, critics))
    agent, reports = jax.lax.scan(epoch, first, jnp.arange(1600).reshape(16, 100))
    likeliest = Noise.draw(policy.layout, key_at(0), 2, Sampling(0))
    reports = jax.tree.map(lambda x: x[-1].mean(), reports)
    return agent.policy.decide(history([0, 1]), likeliest).action, reports


@pytest.mark.parametrize(
    ("scale", "factor", "trust"),
    [
        *((1e-4, None, None), (1e4, None, None), (1, 1.0, (0.95, 1))),
        *((1, -1.0, (0, 0.05)), (1, 0.0, (0, 0))),
    ],
    ids=["tiny rewards", "huge rewards", "a true model", "a lying model", "nothing changes"],
)
def test_it_finds_the_best_actions_whatever_the_units_or_the_model(scale, factor, trust):
    model = None if factor is None else Known(jnp.float32(factor))
    actions, report = learned(logged(scale), model)
    np.testing.assert_allclose(actions, [[-0.5, 0, 2], [0.5, 1, 2]], atol=0.15)
    assert 2 < report["value"] / scale < 3.1  # The best is 1.5 a step, less some for entropy.
    assert report["entropy"] == pytest.approx(-1 + 0.4 * np.log(6), abs=0.25)
    assert "trust" not in report if trust is None else trust[0] <= report["trust"] <= trust[1]


LINE = Codecs.of(spaces.Box(-9, 9, (1,)), spaces.Box(-1, 1, (1,)))


def on_a_line(scale=1.0, shift=0.0):
    seen = shift + scale * np.random.default_rng(0).normal(size=(201, 1))
    return replay_of(LINE, [episode(seen, np.zeros((200, 1)), np.full(200, scale))])


def untrained(learner):
    policy = actor(LINE)
    critics = learner.first_networks(policy, LINE.layouts, np.random.default_rng(0))
    return Agent(policy, learner.first_memory(policy, critics))


@pytest.mark.parametrize("rounds", [False, True])
def test_a_model_with_no_derivative_leaves_the_gradient_to_the_critics(rounds):
    """The state moves by the action, which has a cost. Rounded, only the cost has a slope."""

    class Moving(WorldModel):
        loss = None

        def step(self, state, action, key):
            seen = jnp.round(64 * action) / 64 if rounds else action
            step = Prediction(seen, -(action[:, 0] ** 2), jnp.zeros(len(action), bool), {})
            return state.then(action, seen), step

    class Linear:
        """`Q = s + 3 a + 5 (the last action)`. By the model the slope at 0 is 1, and 5 more."""

        def of(self, decision):
            value = decision.details.history.observation[:, 0] + 3 * decision.action[:, 0]
            value += 5 * decision.details.history.actions.sum((1, 2))
            return [jnp.stack([value, value])] * 2

    policy, rows = (
        eqx.tree_at(lambda x: x.head.weight, actor(LINE, frames=2), jnp.zeros((16, 2))),
        jnp.arange(8),
    )
    world = Simulator(Moving(), jax.device_put(on_a_line().buffer()), layout=policy.layouts[0])
    values = SoftValues(policy, Linear(), Scales(1.0, 1.0, 0.0), jnp.zeros(2), jnp.zeros(2))

    @jax.jit
    def slope(tried):
        is_smooth = _is_differentiable(world, rows, tried, -tried, key_at(0))
        trust = Trust(jnp.ones(()), jnp.ones(2), jnp.ones(()), is_smooth)
        starts, noise = Starts(world.buffer.table.history(rows, 2), rows), jnp.zeros((2, 8, 1))

        def value(first):
            moved = Noise.none(policy.layout, 2, 8)._replace(normal=noise.at[0].set(first))
            return values.expanded(world, trust, starts, moved, 0.0, key_at(0)).values.mean()

        def action(first):
            moved = Noise.none(policy.layout, 8)._replace(normal=noise[0] + first)
            return policy.decide(starts.history, moved).action.mean()

        return jax.grad(value)(0.0) / jax.grad(action)(0.0)

    assert slope(jnp.linspace(0.1, 0.9, 8)[:, None]) == pytest.approx(3 if rounds else 6)


def test_new_units_of_observations_and_rewards_change_no_action_and_no_value():
    learner, replay = SAC(width=16, discount=0.5), on_a_line(scale=3.0, shift=2.0)
    before, buffer = untrained(learner), jax.device_put(replay.buffer())
    before = before._replace(memory=learner._values(before, on_a_line().buffer())[1])
    after = learner.adapted(before, before.policy.adapted(replay.statistics(), True), buffer)
    past = History(jnp.float32([-1, 0.5, 4]).reshape(3, 1, 1), jnp.zeros((3, 0, 1)))

    def action_and_value(agent, buffer):
        values = learner._values(agent, buffer)[0]
        decision = values.policy.decide(past, Noise.none(LINE.layouts.action, 3))
        return decision.action[:, 0], values.of(decision)[0] / values.scales.reward

    assert after.policy.normalizer.scale == pytest.approx(3, rel=0.2)
    old, new = action_and_value(before, on_a_line().buffer()), action_and_value(after, buffer)
    np.testing.assert_allclose(new, old, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    ("rewards", "terminated", "halvings"),
    [
        (np.full(5000, -1), False, 0),
        (np.tile([1e-5, -1e-5], 2500), False, 5 / 6),
        (np.linspace(0, 1, 5000), False, np.inf),
        (np.full(5000, -1), True, 5),
        (np.arange(5000) % 50 == 0, True, 1),
    ],
    ids=["one reward", "dense and stalled", "dense and rising", "a cost of time", "sparse"],
)
def test_exploration_fades_as_rewards_come(rewards, terminated, halvings):
    recorded = episode(np.zeros((5001, 1)), np.zeros((5000, 1)), rewards, terminated)
    weight = sac._exploration_weight(replay_of(LINE, [recorded]).buffer())
    assert weight == pytest.approx(0.5**halvings, rel=1e-4)
