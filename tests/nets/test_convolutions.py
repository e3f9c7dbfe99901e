import jax
import jax.numpy as jnp
import numpy as np
import pytest

from simple_rl.nets.convolutions import Convolution, TransposedConvolution, from_patches, to_patches
from simple_rl.nets.frames import Background

AXES = "NHWC", "HWIO", "NHWC"


@pytest.mark.parametrize(
    ("size", "stride"), [(1, 1), (2, 1), (3, 1), (2, 2), (5, 2), (8, 4), (1, 3)]
)
def test_a_convolution_and_its_gradients_equal_those_of_lax(size, stride):
    random = np.random.default_rng(0)
    layer = Convolution.create(random, 2, 3, size, stride)
    x = random.normal(size=(2, 7, 8, 2)).astype(np.float32)

    def plain(layer, x):
        strides = stride, stride
        y = jax.lax.conv_general_dilated(x, layer.weight, strides, "SAME", dimension_numbers=AXES)
        return y + layer.bias

    def with_gradients(function):
        y, back = jax.vjp(function, layer, x)
        return jax.tree.leaves((y, back(jnp.sin(y))))

    both = jax.jit(lambda: (with_gradients(Convolution.__call__), with_gradients(plain)))()
    for ours, theirs in zip(*both, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_an_enlargement_spreads_a_cell_over_the_four_by_four_pixels_around_it():
    layer = TransposedConvolution.create(np.random.default_rng(0), 1, 1)
    x = np.zeros((1, 4, 4, 1), np.float32)
    x[0, 1, 2] = 1
    y = np.asarray(jax.jit(lambda x: layer(x, 7, 8))(x))[0, ..., 0]
    assert y.shape == (7, 8)
    assert sorted(y[1:5, 3:7].ravel()) == sorted(layer.convolution.weight.ravel())
    assert np.count_nonzero(y) == 16


def test_patches_hold_neighbours_and_give_the_frame_back():
    frame = np.arange(15).reshape(3, 5, 1)
    patches = to_patches(frame, 2)
    assert patches[0, 1].tolist() == [2, 3, 7, 8]
    assert patches[1, 2].tolist() == [14, 0, 0, 0]
    assert (from_patches(patches, 2, 3, 5) == frame).all()


def test_the_backdrop_leaves_what_moves_at_a_size_of_one():
    frames = np.full((5, 1, 5, 1), 80, np.uint8)
    frames[range(5), 0, range(5)] = 50
    background = Background.of(frames)
    np.testing.assert_allclose(background(frames)[:, 0, :, 0], -np.eye(5), atol=1e-6)
    assert (background.restore(background(frames)) == frames).all()


@pytest.mark.parametrize("contrast", [1.0, 20.0, 255.0])
def test_the_backdrop_gives_back_every_shade(contrast):
    shades = np.arange(256, dtype=np.uint8)
    background = Background(np.float32(87), np.float32(contrast))
    assert (background.restore(background(shades)) == shades).all()
