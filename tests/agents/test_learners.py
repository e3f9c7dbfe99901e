"""Each learner on a probe: two pure functions whose best action and true values are known."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from simple_rl.agents.algorithm import Agent
from simple_rl.agents.dqn import DQN
from simple_rl.agents.on_policy import Rollout
from simple_rl.agents.ppo import PPO
from simple_rl.agents.reinforce import REINFORCE
from simple_rl.agents.rollout import ClosedLoop, rollout
from simple_rl.agents.value_tasks import Targets, WithTarget, policy_task, value_task
from simple_rl.data.batches import History
from simple_rl.models.model import Prediction
from simple_rl.nets.layers import Linear
from simple_rl.policies.architectures import MLPPolicy
from simple_rl.policies.distributions import Noise
from simple_rl.policies.values import BucketHead
from simple_rl.spaces.codec import Codecs
from simple_rl.trainer.devices import key_at
from simple_rl.trainer.loop import Loop
from simple_rl.trainer.slices import Clock
from simple_rl.trainer.tasks import Optimizer
from tests.support import episode, replay_of, trained

FAST = Optimizer(0.01)


def history(states):
    states = jnp.asarray(states, jnp.float32)
    return History(states.reshape(-1, 1, 1), jnp.zeros((len(states), 0, 1)))


def policy_for(codecs, torsos=2):
    settings = MLPPolicy(width=16, depth=1, torsos=torsos)
    return settings.create(codecs.layouts, np.random.default_rng(0))


class Fixed(NamedTuple):
    observation: jax.Array


def dreamed(policy, seen, outcome, sampling, horizon, key):
    """In an env whose states never change. `outcome` gives the rewards and terminations."""

    def step(state, action, key):
        return state, Prediction(state.observation, *outcome(action[:, 0]), {})

    start = ClosedLoop(Fixed(seen.observation), policy.begin(seen))
    noise = Noise.draw(policy.layout, key, (horizon, len(seen.actions)), sampling)
    return Rollout.of(policy, rollout(policy, step, start, noise, jnp.arange(horizon))[1])


def learn(learner, action_space, reward, iterations=200):
    """State 0 terminates after one step. State 1 goes on for ever, past the horizon."""
    states = jnp.arange(64) % 2

    def outcome(action):
        return reward(states, action), states == 0

    def iterate(number, agent):
        key, other = jax.random.split(key_at(0, number))
        steps = dreamed(agent.policy, history(states), outcome, learner.sampling, 3, key)
        return learner.update(agent, steps, Clock(other, number, 1 - number / iterations))[0]

    def all_iterations(policy):
        return jax.lax.fori_loop(0, iterations, iterate, Agent(policy, learner.start(policy)))

    return jax.jit(all_iterations)(policy_for(Codecs.of(spaces.Discrete(2), action_space)))


def matching(states, actions):
    return 1.0 * (states == actions)


@pytest.mark.parametrize(
    "learner",
    [PPO(FAST, discount=0.8), REINFORCE(Optimizer(0.1), discount=0.8)],
    ids=["PPO", "REINFORCE"],
)
@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_the_horizon_bootstraps_and_a_termination_does_not_in_any_units(learner, scale):
    policy = learn(learner, spaces.Discrete(2), lambda *step: scale * matching(*step)).policy
    assert policy(history([0, 1]))[0].logits.argmax(-1).ravel().tolist() == [0, 1]
    assert (policy.value(history([0, 1])) / scale).tolist() == pytest.approx([1, 5], rel=0.1)


def test_ppo_finds_a_real_valued_action():
    def reward(states, actions):
        return -((actions - states + 0.3) ** 2)

    agent = learn(PPO(discount=0.5), spaces.Box(-1, 1, (1,)), reward, iterations=400)
    assert agent.policy(history([0, 1]))[0].mean.ravel().tolist() == pytest.approx(
        [-0.3, 0.7], abs=0.08
    )


def test_reinforce_without_a_baseline_or_normalising():
    learner = REINFORCE(Optimizer(0.05), discount=0.5, normalize_returns=False, baseline=False)
    policy = learn(learner, spaces.Discrete(2), matching).policy
    assert jax.nn.softmax(policy(history([0, 1]))[0].logits)[:, 0].diagonal().min() > 0.9
    assert policy.value(history([0, 1])).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("options", "later"),
    [
        ({"td_loss": "huber", "target_period": 5}, 8),
        ({"td_loss": "squared", "target_rate": 0.3}, 8),
        ({"target_period": 1000}, 0),
    ],
    ids=["hard", "soft", "never"],
)
def test_dqn_finds_the_action_values(options, later):
    learner = DQN(FAST, discount=0.8, reward_scale=2, minibatches=4, **options)
    values = learn(learner, spaces.Discrete(2), matching).policy(history([0, 1]))[0].logits
    assert values.ravel().tolist() == pytest.approx([2, 0, later, 2 + later], abs=0.15)


CHAIN = Codecs.of(spaces.Discrete(7), spaces.Discrete(2))


def chain():
    """Six steps to the end. Action 1 pays 2 and action 0 nothing, so a step is worth 1."""
    actions = np.array([[0, 1] * 3, [1, 0] * 3, [0] * 6, [1] * 6])
    recorded = [episode(np.arange(7), each, 2 * each, terminated=True) for each in actions]
    return replay_of(CHAIN, recorded).buffer()


def chain_error(weights):
    truth = [sum(0.9**n for n in range(6 - state)) for state in range(6)]
    return np.abs(weights.online.value(history(range(6))) - np.array(truth)).mean()


@pytest.mark.parametrize(
    ("k", "decay", "expected"),
    [(1, 1, 6), (3, 1, 3.75), (3, 0.5, 6 / 2 + 4.5 / 4 + 3.75 / 4), (9, 1, 2.625)],
)
def test_value_targets_on_paper(k, decay, expected):
    class Ten:
        def value(self, history):
            return jnp.full(len(history.observations), 10.0)

    # From the first step, the returns over one, two and three steps are 6, 4.5 and 3.75.
    recorded = episode(np.arange(5), rewards=[1, 2, 2, 1], terminated=True)
    table = jax.device_put(replay_of(CHAIN, [recorded]).buffer().table)
    targets = Targets(discount=0.5, k=k, gae_lambda=decay)
    assert jax.jit(lambda: targets(Ten(), table.batch(jnp.array([0]), 1, k)))() == expected


@pytest.mark.parametrize(("period", "low", "high"), [(20, 0, 0.25), (600, 1, 9)])
def test_values_on_a_chain_need_frequent_syncs(period, low, high):
    policy = policy_for(CHAIN)
    task = value_task(Targets(0.9, batch_size=256), FAST, sync_at=lambda steps: steps % period == 0)
    weights = trained(Loop([task]), WithTarget(policy, policy), chain(), 600)
    print(f"mean error with a sync every {period} steps: {chain_error(weights):.3f}")
    assert low <= chain_error(weights) < high
    assert weights.target.value(history([0])) == weights.online.value(history([0]))


def test_value_and_policy_tasks_alternate_on_one_network():
    policy, targets = (
        policy_for(CHAIN, torsos=1),
        Targets(0.9, k=2, gae_lambda=0.5, batch_size=256),
    )
    tasks = [value_task(targets, FAST, lambda steps: steps % 10 == 0), policy_task(targets, FAST)]
    loop = Loop(tasks, which_task=lambda step: int(step % 20 >= 15))
    weights = trained(loop, WithTarget(policy, policy), chain(), 1010)
    assert chain_error(weights) < 0.3
    assert jax.nn.softmax(weights.online(history(range(6)))[0].logits)[:, 0, 1].min() > 0.7


@pytest.mark.parametrize("learner", [PPO(), REINFORCE()], ids=["PPO", "REINFORCE"])
def test_the_threshold_steers_every_learner_that_has_advantages(learner):
    def gradient_norm(threshold):
        policy, generator = policy_for(CHAIN), np.random.default_rng(0)
        head = BucketHead(Linear.create(generator, 16, 9, gain=5), 1.0, threshold)
        policy, seen = dataclasses.replace(policy, value_head=head), history(np.arange(6))
        steps = dreamed(policy, seen, lambda x: (x, x > 9), learner.sampling, 2, key_at(0))
        agent = Agent(policy, learner.start(policy))
        return learner.update(agent, steps, Clock(key_at(1), 0, 1.0))[1]["gradient_norm"]

    plain, steered = jax.jit(lambda: (gradient_norm(0.0), gradient_norm(0.5)))()
    assert plain != pytest.approx(float(steered), rel=1e-5)
