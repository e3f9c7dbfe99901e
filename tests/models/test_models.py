import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from simple_rl.data.batches import History
from simple_rl.models.ensemble import Ensemble
from simple_rl.models.serialized import Serialized
from simple_rl.nets.transformer import Transformer
from simple_rl.run.settings import SimPLe, Trainer
from simple_rl.run.state import model_loop
from simple_rl.spaces.codec import Codecs
from simple_rl.trainer.devices import key_at
from simple_rl.trainer.slices import Ramp
from simple_rl.trainer.tasks import Optimizer
from tests.support import episode, replay_of, trained


def fitted(settings, codecs, recorded, steps):
    replay = replay_of(codecs, recorded)
    model = settings.create(codecs.layouts, np.random.default_rng(0)).adapted(replay.statistics())
    loop = model_loop(SimPLe(model=settings, trainer=Trainer(Optimizer(0.01), batch_size=128)))
    return trained(loop, model, replay.buffer(), steps, Ramp(0, steps, 1, 0.01))


@jax.jit
def predict(model, history, action):
    return model.step(model.begin(history), action, key_at(0))[1]


def test_the_ensemble_learns_a_linear_system_that_takes_two_frames_to_see():
    random, units = np.random.default_rng(0), np.array([1e-6, 1e6, 0])

    def following(before, now, action):
        return 0.9 * now - 0.5 * before + action * [1, -1, 0]

    def record():
        actions, states = random.uniform(-1, 1, (30, 1)), [np.zeros(3)] * 2
        for action in actions:
            states.append(following(*states[-2:], action))
        states = np.array(states[1:])
        return episode(states * units + [0, 0, 7], actions, 100 * states[1:, 0])

    codecs = Codecs.of(spaces.Box(-np.inf, np.inf, (3,), np.float64), spaces.Box(-1, 1, (1,)))
    model = fitted(Ensemble(3, 32, 2, history=2), codecs, [record() for _ in range(40)], 1000)
    fresh = record().arrays
    frames = np.stack([fresh["observations"][:-2], fresh["observations"][1:-1]], axis=1)
    history, actions = History(frames, fresh["actions"][:-1, None]), fresh["actions"][1:]
    prediction = predict(model, history, actions)
    error = (prediction.observation - fresh["observations"][2:])[:, :2] / units[:2]
    assert np.abs(error).mean() < 0.03  # The states are about 0.8 in size.
    assert (prediction.observation[:, 2] == 7).all()
    assert np.abs(prediction.reward - fresh["rewards"][1:]).mean() < 4
    assert not prediction.terminated.any()  # Each episode ended, but by a time limit.
    unseen = predict(model, history._replace(observations=10 * frames), actions)
    assert unseen.info["disagreement"].mean() > 5 * prediction.info["disagreement"].mean()


@pytest.mark.parametrize(
    "settings",
    [Ensemble(2, 16, 1), Serialized(Transformer(4, width=16, depth=1))],
    ids=["ensemble", "serialized"],
)
def test_chance_decides_observation_reward_and_termination_together(settings):
    codecs = Codecs.of(spaces.Discrete(3, start=10), spaces.Discrete(2))
    wins, goes_on = episode([11, 12], rewards=[1], terminated=True), episode([11, 10])
    model = fitted(settings, codecs, [wins] * 3 + [goes_on] * 7, 500)
    start = History(np.ones((2000, 1, 1)), np.zeros((2000, 0, 1)))
    observation, reward, terminated, _ = predict(model, start, np.zeros((2000, 1)))
    won = observation[:, 0] == 2
    assert won.mean() == pytest.approx(0.3, abs=0.04)
    assert (observation == 0).mean() == pytest.approx(0.7, abs=0.04)  # Never the mean of the two.
    assert (terminated == won).mean() > 0.99
    assert np.abs(reward - won).mean() < 0.03


SYMBOLS = Codecs.of(spaces.Dict(a=spaces.Box(0, 1, (1,)), b=spaces.Discrete(3)), spaces.Discrete(2))


def serialized():
    settings = Serialized(Transformer(8, precision=2, history=2, width=8), significance_decay=0.5)
    return settings.create(SYMBOLS.layouts, np.random.default_rng(0))


def test_cached_decoding_equals_reading_the_whole_sequence_again():
    random, model = np.random.default_rng(0), serialized()
    prompt, gumbel = random.integers(2, size=(50, 8)), 0.1 * random.gumbel(size=(3, 50, 8))

    def uncached(model, symbols):
        for choices, noise in zip(np.array([8, 8, 3]), gumbel, strict=True):
            logits = model._logits(model.trunk(symbols)[:, -1], choices)
            symbols = jnp.column_stack([symbols, jnp.argmax(logits + noise, axis=-1)])
        return symbols[:, 8:], model.trunk(symbols)[:, -1]

    symbols, hidden = jax.jit(lambda model: model.decode(prompt, gumbel))(model)
    expected_symbols, expected_hidden = jax.jit(uncached)(model, prompt)
    np.testing.assert_array_equal(symbols, expected_symbols)
    np.testing.assert_allclose(hidden, expected_hidden, atol=1e-5)
    assert len(np.unique(symbols, axis=0)) > 10
    assert symbols[:, 2].max() == 2


def test_the_loss_covers_observations_by_significance_and_not_padding():
    recorded = episode(np.zeros(3))
    recorded.arrays.update({"observations/a": np.zeros((3, 1)), "observations/b": np.zeros(3)})
    table = jax.device_put(replay_of(SYMBOLS, [recorded]).buffer().table)
    loss = jax.jit(lambda model: model.loss(table.batch(jnp.arange(2), 2), None))
    values, weights = loss(serialized())["observation_loss"]
    assert weights.tolist() == [[[0, 0, 0], [1, 0.5, 1]], [[1, 0.5, 1], [1, 0.5, 1]]]
    np.testing.assert_allclose(values[1, 1], np.log([8, 8, 3]), atol=0.5)  # It knows nothing yet.
