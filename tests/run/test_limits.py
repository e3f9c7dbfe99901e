"""Rates and masks hold wherever a policy acts, and limits on observations are learned."""

from contextlib import closing

import jax
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import simple_rl
from simple_rl.analysis.trained_model import TrainedModel
from simple_rl.envs.making import Env
from simple_rl.envs.pool import EnvPool
from simple_rl.envs.stepping import play
from simple_rl.spaces.codec import Codecs
from simple_rl.spaces.limits import Limits
from tests import probes
from tests.support import GENERAL, TINY, episode, episodes, imagined, replay_of, slow, train_tiny


def dreamed(run):
    return jax.jit(imagined)(TrainedModel(run).simulator, simple_rl.load_policy(run).network)


@given(st.floats(-1e4, 1e4), st.floats(1, 1e3), st.floats(0.01, 0.9), st.floats(-1, 1))
def test_no_rounding_takes_a_move_past_its_rate(low, span, share, start):
    codecs = Codecs.of(
        spaces.Discrete(2), spaces.Box(np.float32(low), np.float32(low + span), (1,))
    )
    Limits({0: share * span}).mark(codecs)
    acting, limits = codecs.action, codecs.action.filter()
    before = acting.unflatten(limits(limits.decode(np.float32([start]))))["actions"]
    after = [limits(limits.decode(np.float32([x])), np.float64(before)) for x in (-1, 1)]
    moves = [abs(float(acting.unflatten(x)["actions"][0]) - float(before[0])) for x in after]
    assert min(share, 0.5) * span - 0.005 <= max(moves) <= share * span


def test_a_rate_limited_choice_on_paper():
    codecs = Codecs.of(spaces.Discrete(2), spaces.Box(0, 20, (1,)))
    Limits({0: 2}).mark(codecs)
    layout = codecs.action.layout
    previous = np.float32([0.5, 0.9, *layout.blank]).reshape(3, 1)
    moved = layout.filter.squash(np.full((3, 1), 0.5, "f"), previous)
    np.testing.assert_allclose(moved.ravel(), [0.6, 0.925, 0.5], atol=1e-5)
    np.testing.assert_allclose(layout.filter.unsquash(moved, previous), 0.5, atol=1e-5)


def test_the_filter_stands_between_any_policy_and_the_env():
    env = probes.Stopwatch()
    codecs = Codecs.of(env.observation_space, env.action_space)
    proposals = iter(np.float32([[9], [-9], [-9], [0]]))
    Limits({0: 0.25}).mark(codecs)
    with closing(EnvPool(Env(), lambda: env)) as envs:
        steps = list(play(envs.clients[0], codecs, lambda _: lambda *_: next(proposals), 0, 4, ""))
    assert [step.action["actions"].item() for step in steps] == pytest.approx(
        [1, 0.75, 0.5, 0.25], abs=1e-5
    )


@pytest.mark.parametrize("config", [TINY, slow(GENERAL)], ids=["ppo", "sac"])
def test_a_rate_holds_in_collection_in_dreams_and_in_the_file(tmp_path, config):
    train_tiny(
        tmp_path, "Limits.rate={0: 0.05}", "Env.kwargs={}", config=[config], env=probes.Stopwatch
    )
    moves = np.concatenate([np.diff(x.arrays["actions"], axis=0) for x in episodes(tmp_path)])
    assert 0.049 < abs(moves).max() <= 0.05
    policy = simple_rl.load_policy(tmp_path)
    assert abs(policy([0, 0])) < 0.5
    policy.reset(action=[1.0])
    assert 0.95 <= policy([0, 0]) < 1
    if config == TINY:
        rollout = dreamed(tmp_path)
        before, after = (x.actions[..., 0, 0] for x in (rollout.histories, rollout.next_histories))
        moves = abs(after - before)[~rollout.outcomes.terminated & (before < 1.5)]
        assert 0.02 < moves.max() < 0.05 + 1e-7  # Only the env's own units keep it exactly.


@pytest.mark.parametrize(
    ("way", "config", "bindings"),
    [
        ("observation", TINY, []),
        slow("info", TINY, ["SimPLe.learner=@DQN()"]),
        ("method", GENERAL, ["SimPLe.model=None"]),
    ],
)
def test_a_masked_action_is_never_taken(tmp_path, way, config, bindings):
    train_tiny(
        tmp_path, f"Env.kwargs={ {'way': way} }", *bindings, config=[config], env=probes.Seats
    )
    policy, env = simple_rl.load_policy(tmp_path), probes.Seats(way)
    assert policy.observation_space == env.observation_space
    assert [policy(env.reset()[0], mask=mask) for mask in np.eye(3, dtype=bool)] == [1, 2, 3]
    if config == TINY:
        rollout = dreamed(tmp_path)
        masks = np.asarray(rollout.histories.observations[:, :, -1, -3:])
        allowed = np.take_along_axis(masks, np.asarray(rollout.actions, int), axis=-1)[..., 0]
        assert (allowed == masks.max(-1)).all()
        assert not masks.all()


def test_the_cost_of_a_limit_on_paper():
    codecs = Codecs.of(spaces.Box(-9, 9, (1,)), spaces.Discrete(2))
    Limits(observations={0: (None, 0.9)}).mark(codecs)
    buffer = replay_of(codecs, [episode([[1.0], [-1], [1], [-1]], rewards=[2, 2, 2])]).buffer()
    assert buffer.table.rewards[:3].tolist() == [2, 2, 2]
    np.testing.assert_allclose(buffer.penalized().table.rewards[:3], [2, 2 - 2 * 3.5, 2], atol=1e-5)


def test_a_limit_comes_before_the_reward(tmp_path):
    """The env pays for going down to 0.2, where it rests under the lowest action."""
    effort = "world_model/Trainer.first_steps=600", "Dreams.iterations=250", "Dreams.count=32"
    more = "SimPLe.n_epochs=1", "SimPLe.real_steps_per_epoch=300", "Eval.episodes=0"
    train_tiny(tmp_path, "Limits.observations={0: (0.5, None)}", *effort, *more, env=probes.Slope)
    policy, env = simple_rl.load_policy(tmp_path), probes.Slope()
    seen, _ = env.reset(seed=0)
    for _ in range(20):
        seen, *_ = env.step(policy(seen))
    assert 0.5 < seen < 0.8


@pytest.mark.parametrize(
    ("bindings", "expected"),
    [
        (["Limits.rate={0: 1}", "SimPLe.learner=@DQN()"], "DQN takes one Discrete action"),
        (["Limits.rate={0: 1}"], "Limits.rate: the action has no part 0"),
        (["Limits.rate={0: -1}"], "should be greater than 0"),
        (["Limits.observations={9: (0, 1)}"], "positions 0 to 3"),
        (["Limits.observations={0: (1, 0)}"], r"must be \(low, high\)"),
        (["Limits.observations={0: (0, 1)}", "Env.given=[0]"], "no action can move it"),
    ],
)
def test_a_limit_that_makes_no_sense(tmp_path, bindings, expected):
    with pytest.raises(simple_rl.UsageError, match=expected):
        train_tiny(tmp_path, *bindings)
