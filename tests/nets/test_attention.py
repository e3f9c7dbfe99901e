"""The view from the thing that the actions move, and the finding of that thing."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from simple_rl.data.batches import History
from simple_rl.policies import attention
from simple_rl.policies.attention import SIDE, Attention
from simple_rl.policies.convolutional import ConvolutionalTorso
from simple_rl.spaces.codec import Codecs
from simple_rl.spaces.images import Images
from simple_rl.trainer.devices import key_at
from simple_rl.trainer.tasks import Task
from simple_rl.trainer.update import train_step

SHAPE = 9, 12


def cell(row, column):
    grid = np.zeros((1, *SHAPE), np.float32)
    grid[0, row, column] = 1
    return grid


@pytest.mark.parametrize(
    ("own", "other", "bands", "weight"),
    [
        ((4, 4), (4, 4), (0, 0), 1),
        ((1, 2), (2, 0), (1, -2), 1),
        ((7, 9), (8, 7), (1, -2), 1),  # The same, in another corner.
        ((4, 0), (1, 4), (-3, 3), 0.55**2),
        ((8, 0), (3, 11), (-4, 4), 0.3**2),
    ],
)
def test_a_thing_is_seen_by_where_it_is_beside_oneself(own, other, bands, weight):
    rows, columns = attention.marginals(cell(*own))
    around = np.asarray(attention.pooled(cell(*other)[..., None], rows, columns))
    assert (np.argwhere(around.reshape(SIDE, SIDE).T) - SIDE // 2).tolist() == [list(bands)]
    assert (around.sum(), rows.argmax(), columns.argmax()) == pytest.approx((weight, *own))


def test_the_view_is_from_the_likelier_place():
    rows, _ = attention.marginals(0.75 * cell(2, 3) + 0.25 * cell(5, 3))
    assert rows[0, [2, 5]].tolist() == pytest.approx([0.9, 0.1])


def test_the_encoder_reads_the_changes_and_then_the_latest_frame():
    layouts = Codecs.of(spaces.Box(0, 1, (8, 8, 1), bool), spaces.Discrete(2), Images()).layouts
    torso = ConvolutionalTorso.create(
        np.random.default_rng(0), layouts, 3, 1, (), 4, attentive=True
    )
    frames = np.zeros((1, 3, 8, 8, 1), np.uint8)
    frames[0, :, 0, :2, 0] = [[1, 1], [0, 1], [1, 1]]
    np.testing.assert_allclose(torso._grid(frames)[0, 0, :2], [[-1, 1, 0.5], [0, 0, 0.5]])


def test_the_loss_is_the_cost_of_each_entry_and_none_where_no_action_came_before():
    space = spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.Discrete(2), spaces.Discrete(3)])
    actions = Codecs.of(spaces.Discrete(2), space).layouts.action
    module = Attention.create(np.random.default_rng(0), (1, 1), 1, 1, actions)
    says = np.float32([0.5, *np.log([1, 3, 2, 2, 4])]) / attention.LOGIT_SCALE
    module = eqx.tree_at(lambda x: x.inverse_model.bias, module, says)
    nothing, taken = np.zeros((2, 1, 1, 1), np.float32), np.stack([[-0.5, 1, 2], actions.blank])
    nll = module.nll(nothing, np.ones((2, 1, 1)), nothing, taken)
    assert nll == pytest.approx([1 - np.log(3 / 4) - np.log(4 / 8), 0.25], abs=1e-5)


@pytest.mark.parametrize(
    ("space", "offsets"),
    [(spaces.Discrete(3), ()), (spaces.Box(-1, 1, (1,)), ()), (spaces.Discrete(3), (1, 2))],
    ids=["class", "real", "beside a glimpse"],
)
def test_it_finds_what_the_actions_move_among_things_that_move_by_themselves(space, offsets):
    generator, count = np.random.default_rng(0), 400
    rows, columns = generator.integers(1, [[[8]], [[11]]], (2, count, 3))
    moves = generator.integers(-1, 2, (count, 3))
    frames = np.zeros((count, 2, *SHAPE, 3), np.uint8)
    for time, places in enumerate([columns - moves, columns]):
        frames[np.arange(count)[:, None], time, rows, places, np.arange(3)] = 1
    ours = 1  # Each thing has a channel.
    actions = moves[:, ours] + isinstance(space, spaces.Discrete)
    history = History(frames, np.float32(actions).reshape(count, 1, 1))
    layouts = Codecs.of(spaces.Box(0, 1, (*SHAPE, 3), bool), space, Images()).layouts
    torso = ConvolutionalTorso.create(
        generator, layouts, 2, 1, ((8, 3, 1),), 4, attentive=True, offsets=offsets
    )
    task = Task(lambda x, batch, _: {"loss": x.with_loss(batch)[1]}, lambda batch, *_: batch)

    def step(state, chosen):
        batch = jax.tree.map(lambda x: jnp.asarray(x)[chosen], history)
        return train_step(task, *state, batch, key_at(0), 0)[:2], None

    batches = generator.integers(count, size=(600, 16))
    (trained, _), _ = jax.lax.scan(step, (torso, task.start(torso)), batches)

    def found(torso):
        weights = torso.attention.weights(torso.background(frames[:, -1]))
        return weights[np.arange(count), rows[:, ours], columns[:, ours]].mean()

    assert found(torso) < 0.02
    assert found(trained) > 0.9
