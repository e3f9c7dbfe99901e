"""What a policy, a learner or a source of steps may be, beyond the built-in ones."""

import threading
from dataclasses import dataclass

import equinox as eqx
import gin
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import simple_rl
from simple_rl import extend
from simple_rl.api import collect
from simple_rl.config import parsing
from simple_rl.data.episodes import EpisodeBatch
from simple_rl.data.store import EpisodeId, EpisodeStore
from simple_rl.envs.stepping import Feedback
from simple_rl.models.simulator import Simulator
from simple_rl.policies import acting
from simple_rl.policies.architectures import MLPPolicy
from simple_rl.policies.distributions import Sampling
from simple_rl.policies.policy import Decision, Policy
from simple_rl.run.dataset import Dataset
from simple_rl.run.imagination import dreamed_return
from simple_rl.run.mode import Epoch, Span
from simple_rl.run.model_training import TrainModel
from simple_rl.run.policy_training import TrainWithModel
from simple_rl.run.settings import resolve
from simple_rl.run.state import first_state
from simple_rl.spaces.codec import Codecs
from simple_rl.spaces.images import Images
from simple_rl.spaces.layouts import Layout
from tests import probes
from tests.support import GENERAL, episode, replay_of, rows, train_tiny


class Summing(Policy):
    """Its memory is no stack of frames: it acts by the sum of all that it has seen."""

    layout: Layout = eqx.field(static=True)
    frames: int = eqx.field(static=True, default=1)

    def decide(self, history, noise):
        raise NotImplementedError

    def begin(self, history):
        return jnp.zeros((len(history.actions), 1))

    def act(self, carry, observation, noise):
        carry += observation["vector"] + observation["frame"].max((1, 2)) / 10
        return carry, Decision(carry)


class PaysTheAction(extend.WorldModel):
    def loss(self, batch, keys):
        raise NotImplementedError

    def step(self, state, action, key):
        never = jnp.zeros(len(action), bool)
        prediction = extend.Prediction(state.observation, action[:, 0], never, {})
        return state.then(action, state.observation), prediction


def test_a_tree_of_parts_and_a_carry_pass_through_dreams_and_real_steps():
    space = spaces.Dict(eye=spaces.Box(0, 255, (8, 8), np.uint8), arm=spaces.Box(-9, 9, (1,)))
    codecs = Codecs.of(space, spaces.Box(-1, 1, (1,)), Images())
    assert [(x.name, x.dimensions) for x in codecs.layouts.observation.parts] == [
        ("observations/arm", range(1)),
        ("observations/eye", range(0)),
    ]
    value = {"eye": np.full((8, 8), 20, np.uint8), "arm": np.float32([1])}
    parts = codecs.observation.split(value)
    seen = codecs.observation.encode_one(parts)
    np.testing.assert_equal(codecs.observation.decode(seen), value)

    policy = Summing(codecs.layouts.action)
    choose = acting.behavior(policy, Sampling())(0)
    assert [choose(seen, Feedback()).item() for _ in range(3)] == [3, 6, 9]

    arrays = {name: np.stack([x] * 3) for name, x in parts.items()}
    recorded = EpisodeBatch.one(
        arrays | {"actions": np.zeros((2, 1)), "rewards": np.zeros(2)}, False, True
    )
    replay = replay_of(codecs, [recorded])
    assert replay.statistics().observations.mean.tolist() == [1]
    simulator = jax.device_put(Simulator(PaysTheAction(), replay.buffer(), frames=2))
    assert dreamed_return(Sampling(), 2, simulator, policy, 0, 3) == 3 + 6 + 9


def test_acting_sees_the_histories_that_training_does():
    codecs = Codecs.of(spaces.Box(-9, 9, ()), spaces.Box(-1, 1, (1,)))
    policy = MLPPolicy(4, 1, frames=3).create(codecs.layouts, np.random.default_rng(0))
    choose, seen = acting.behavior(policy, Sampling(0))(0), np.float32([3, -1, 4, 1, -5])
    actions = np.array([choose(x[None], Feedback()) for x in seen[:-1]])
    table = jax.device_put(replay_of(codecs, [episode(seen, actions)]).buffer().table)
    trained_on = policy(table.history(np.arange(4), 3))[0].mean
    np.testing.assert_allclose(trained_on, actions, rtol=1e-4)


@gin.configurable
@dataclass(frozen=True)
class Asking(extend.Algorithm):
    """Keeps a network of its own, reads real steps, and differentiates the model."""

    def first_networks(self, policy, layouts, generator):
        return np.zeros(layouts.action.size, np.float32)

    def first_memory(self, policy, networks):
        return networks

    def learn_from(self, agent, experience, clock):
        world, real = experience.world, experience.real
        starts = real.training.draw(clock.key, 8)

        def reward(action):
            return world.step(world.at(starts), jnp.tile(action, (8, 1)), clock.key)[
                1
            ].reward.mean()

        report = {
            "slope": jax.grad(reward)(agent.memory)[0],
            "paid": real.table.rewards[starts].max(),
        }
        return agent._replace(memory=agent.memory + 1), report


def test_a_learner_gets_what_it_asks_for(tmp_path):
    bindings = "SimPLe.learner=@Asking()", "world_model/Trainer.first_steps=1500", "Eval.episodes=0"
    train_tiny(tmp_path, *bindings, "SimPLe.n_epochs=1", "SimPLe.longest_hold=1", env=probes.Slope)
    [row] = rows(tmp_path, "policy")
    assert row["slope"] == pytest.approx(-2, abs=0.5)  # The env pays minus an action of 1 to 5.
    assert -5 < row["paid"] < -1
    assert simple_rl.Checkpoints(tmp_path / "checkpoints").newest().arrays["agent/memory"] == 3


def test_a_run_opens_from_the_spaces_of_its_episodes(tmp_path, monkeypatch):
    collect("CartPole-v1", 100, tmp_path / "data")
    monkeypatch.setattr("gymnasium.make", None)
    offline = "Env.id=None", "SimPLe.real_steps_per_epoch=0", "Eval.episodes=0"
    train_tiny(tmp_path / "run", *offline, f"SimPLe.initial_episodes='{tmp_path}/data'")
    (tmp_path / "data").rename(tmp_path / "gone")
    assert train_tiny(tmp_path / "run", "SimPLe.n_epochs=3", config=())["epoch"] == 3
    assert simple_rl.load_policy(tmp_path / "run")(np.zeros(4)) in (0, 1)
    with pytest.raises(simple_rl.UsageError, match="no env is named"):
        train_tiny(tmp_path / "other", *offline, "SimPLe.initial_episodes='log.npz'")


def test_another_schedule_needs_only_the_store_and_the_learners_modes(tmp_path):
    """Here a thread appends while the learner trains on the prefix that it has read."""
    settings = resolve(parsing.read([GENERAL], ["Env.kwargs={}"])).settings
    codecs, store = (
        Codecs.of(spaces.Box(-9, 9, (3,)), spaces.Box(-2, 2, (1,))),
        EpisodeStore(tmp_path),
    )
    generator = np.random.default_rng(0)
    episodes = [episode(generator.random((21, 3)), generator.random((20, 1))) for _ in range(2)]
    store.add(EpisodeId(0, 0, 0), episodes[0])

    def learned(meanwhile):
        data, state = (
            Dataset(settings, codecs, store, 20, to_collect=20),
            first_state(settings, codecs),
        )
        data.read(last_epoch=0)
        for mode in (TrainModel(data), TrainWithModel(data)):
            work = mode.work(state, Span(Epoch(0, 0, 20), 0, 0, 2, {}))
            meanwhile(data)
            *_, (state, _, _) = work
        return jax.tree.leaves(jax.device_get(state))

    def append(data):
        thread = threading.Thread(target=store.add, args=(EpisodeId(1, 0, 0), episodes[1]))
        thread.start()
        thread.join()

    np.testing.assert_equal(learned(lambda _: None), learned(append))
