"""The centre of an object, and the frames as they are seen from there."""

import numpy as np
import pytest
from gymnasium import spaces

from simple_rl.data.batches import History
from simple_rl.policies import glimpse
from simple_rl.policies.attention import peak
from simple_rl.policies.convolutional import ConvolutionalTorso
from simple_rl.policies.squashed import SquashedPolicy
from simple_rl.spaces.codec import Codecs
from simple_rl.spaces.images import Images

HEIGHT, WIDTH, CELL = 48, 40, 4
OFFSETS = 1, 2, 4, 6, 9, 18, 26


def blob(row, column):
    rows, columns = np.mgrid[:HEIGHT, :WIDTH]
    return np.float32(np.exp(-((rows - row) ** 2 + (columns - column) ** 2) / 2))[None]


def seen_from(frames, row, column):
    return np.asarray(glimpse.around(frames, np.float32([[row, column]]), OFFSETS))[0]


@pytest.mark.parametrize("own", [(10.0, 9.0), (20.3, 15.9), (39.5, 28.25)])
def test_the_centre_is_that_of_the_attended_object_to_a_fraction_of_a_pixel(own):
    weights = np.full((1, HEIGHT // CELL, WIDTH // CELL), 0.001, np.float32)
    weights[0, int(own[0]) // CELL, int(own[1]) // CELL] = 0.5
    path = np.add(own, [(3, -2), (0.2, 0), (0, 0)])
    frames = np.stack([blob(*at) + 3 * blob(5, 35) for at in path], axis=1)[..., None] * [1, -1]
    found = glimpse.tracked(frames, peak(weights, CELL), bandwidth=3)
    np.testing.assert_allclose(found[0], path, atol=0.05)


def test_the_convolutions_reach_only_as_many_features_as_the_bottleneck_has():
    view = glimpse.Glimpse.create(np.random.default_rng(0), OFFSETS, context=30, bottleneck=4)
    frames = np.broadcast_to(blob(40, 8)[..., None], (2, 2, HEIGHT, WIDTH, 1))
    one, other = view(frames, np.float32([[40, 8]] * 2), np.eye(2, 30, dtype="f"))
    assert 0 < np.count_nonzero(one != other) <= 4


def test_things_that_stand_alike_look_alike_wherever_the_patches_fall():
    def pair(row, column, apart):
        frame = blob(row, column) - blob(row + apart, column + 5)
        return seen_from(frame[:, None, ..., None], row, column)

    here, there, shifted = pair(10, 9, 2), pair(31, 22, 2), pair(10, 9, 3)
    np.testing.assert_allclose(here, there, atol=1e-4)
    assert np.abs(here - shifted).max() > 0.3


@pytest.mark.parametrize(
    ("pixel", "shares"),
    [
        ((20, 1), {(0, 0): 1}),
        ((19, 4), {(-1, 2): 0.5 / 1.5**0.5, (-1, 4): 0.5 / 2**0.5}),
        ((20, 39), {(0, 26): 1 / 8**0.5}),  # Beyond the last sample.
    ],
)
def test_a_pixel_is_shared_between_the_samples_beside_it(pixel, shares):
    frames = np.zeros((1, 2, HEIGHT, WIDTH, 3), np.float32)
    frames[0, 1, *pixel, 2] = 1
    view = seen_from(frames, 20, 1)
    places = sorted([0, *OFFSETS, *np.negative(OFFSETS)])
    found = {(places[y], places[x]): view[y, x, 5] for y, x in np.argwhere(view.any(-1))}
    assert found == pytest.approx(shares)


@pytest.mark.parametrize("shape", [(8, 8, 1), (10, 23, 4), (96, 64, 3)])
def test_frames_of_any_size_give_features_and_a_loss_for_each_example(shape):
    space = spaces.Box(0, 255, shape, np.uint8, seed=0)
    layouts = Codecs.of(space, spaces.Discrete(2), Images(96, channels_first=False)).layouts
    torso = ConvolutionalTorso.create(
        np.random.default_rng(0), layouts, 2, None, ((4, 3, 1),), 6, attentive=True, offsets=(9, 12)
    )
    frames = np.reshape([space.sample() for _ in range(10)], (5, 2, *shape))
    history = History(frames, np.zeros((5, 1, 1), np.float32))
    features, loss = torso.with_loss(history)
    assert (features.shape, loss.shape) == ((5, 6), (5,))
    assert np.isfinite(loss).all() and features.std(0).max() > 0


@pytest.mark.parametrize("offsets", [(2, 1), (1, 3, 3)])
def test_distances_that_do_not_rise_are_refused(offsets):
    with pytest.raises(ValueError, match="must rise"):
        SquashedPolicy(glimpse=offsets)
