import jax
import numpy as np
import pytest
from gymnasium import spaces

from simple_rl.config import parsing
from simple_rl.data.batches import History
from simple_rl.models.branching import Branching
from simple_rl.models.multistep import degraded, unrolled
from simple_rl.models.video import Video, clipped
from simple_rl.nets.frames import Background
from simple_rl.run.settings import SimPLe, Trainer, resolve
from simple_rl.run.state import model_loop
from simple_rl.spaces.codec import Codecs
from simple_rl.spaces.images import Images
from simple_rl.trainer.devices import key_at
from simple_rl.trainer.slices import Ramp
from simple_rl.trainer.tasks import Optimizer
from tests.probes import Coin
from tests.support import episode, replay_of, trained

SMALL = {"width": 12, "levels": 2, "bits": 8, "history": 1, "steps": 1, "ramp_steps": 200}
BLANK = np.zeros((8, 8, 1), np.uint8)


def dreams_of_the_coin(settings, steps):
    """For each dream: whether it is the left picture, whether the right one, and its reward."""
    codecs = Codecs.of(Coin.observation_space, Coin.action_space, Images())
    pictures = [Coin.side(left)[..., None] for left in (True, False)]
    tosses = [episode([BLANK, pictures[n >= 3]], None, [n < 3], True) for n in range(10)]
    replay = replay_of(codecs, tosses)
    model = settings.create(codecs.layouts, np.random.default_rng(0)).adapted(replay.statistics())
    loop = model_loop(SimPLe(model=settings, trainer=Trainer(Optimizer(0.01), batch_size=16)))
    model = trained(loop, model, replay.buffer(), steps, Ramp(0, steps, 1, 0.01))
    start = History(np.tile(BLANK, (400, 1, 1, 1, 1)), np.zeros((400, 0, 1), np.float32))
    dreamed = jax.jit(lambda x: x.step(start, np.zeros((400, 1), np.float32), key_at(0))[1])(model)
    frames = np.asarray(dreamed.observation, float)
    left, right = (np.abs(frames - each).max((1, 2, 3)) <= 20 for each in pictures)
    assert dreamed.terminated.mean() > 0.95
    return left, right, np.asarray(dreamed.reward)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [Video(**SMALL, dropout=0), Branching(4, 16, 1, history=1)], ids=type
)
def test_a_stochastic_model_dreams_both_sides_of_a_coin_at_their_rates(settings):
    left, right, rewards = dreams_of_the_coin(settings, 800)
    assert (left | right).mean() > 0.95
    assert left.mean() == pytest.approx(0.3, abs=0.08)
    assert rewards[left].mean() > 0.8 > 0.2 > rewards[right].mean()


@pytest.mark.slow
def test_the_deterministic_model_dreams_only_one_side():
    left, right, _ = dreams_of_the_coin(Video(**SMALL, stochastic=False), 300)
    assert not left.any()
    assert right.all()


def test_a_well_known_pixel_gives_no_loss():
    nll = np.array([[0.01, 0.03, 0.53, 1.03]])
    assert clipped(nll, 0.03).tolist() == pytest.approx([(0.5 + 1) / 4])


def test_later_steps_go_on_from_the_models_own_frames():
    codecs = Codecs.of(spaces.Box(0, 255, (1, 1), np.uint8), spaces.Discrete(2), Images())
    table = replay_of(codecs, [episode(np.uint8([10, 20, 30]).reshape(3, 1, 1, 1))]).buffer().table

    def learn(history, real, keys):
        last = history.observations[:, -1]
        return {"loss": (real.frame - last).ravel() * 1.0}, last + 1

    batch = jax.device_put(table).batch(np.array([0]), frames=1, steps=3)
    losses = unrolled(learn, batch, jax.random.split(key_at(0), 1))["loss"]
    assert losses.values[0, :2].tolist() == [20 - 10, 30 - 11]
    assert losses.weights.tolist() == [[True, True, False]]


@pytest.mark.slow
def test_the_shapes_of_the_papers_model():
    settings = resolve(parsing.read(["atari"])).settings
    screen = spaces.Box(0, 255, (210, 160, 3), np.uint8)
    codecs = Codecs.of(screen, spaces.Discrete(6), settings.images)
    model = settings.model.create(codecs.layouts, np.random.default_rng(0))
    assert 60e6 < sum(x.size for x in jax.tree.leaves(model)) < 90e6  # The paper's has 74 million.
    table = jax.device_put(replay_of(codecs, []).buffer().table)
    batch, keys = table.batch(np.zeros(2, int), 4, 6), jax.random.split(key_at(0), 2)
    slope = jax.eval_shape(jax.grad(lambda x: x.loss(batch, keys)["loss"].values.sum()), model)
    assert {x.dtype for x in jax.tree.leaves(slope)} == {np.dtype("float32")}
    dreamed = jax.eval_shape(lambda x: x.step(batch.history, batch.actions[:, 0], keys[0]), model)
    assert dreamed[1].observation.shape == (2, 105, 80, 3)


def test_wear_fades_what_moves_and_leaves_the_backdrop():
    frames = np.full((200, 2, 11, 13, 1), 50, np.uint8)
    frames[:, :, 5, 5] = 150
    background = Background(np.full((11, 13, 1), 50.0), np.array(100.0))
    result = degraded(frames, background, 0.8, jax.random.split(key_at(0), 200))
    ball = np.asarray(result[:, :, 5, 5])
    assert 50 < ball.min() < 90
    assert 0.15 < (ball == 150).mean() < 0.4  # A quarter of the examples stay clean.
    assert (result[:, :, 7:] == 50).all()
