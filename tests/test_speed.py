import jax
import numpy as np

from scripts.speed import operations
from simple_rl.nets.convolutions import Convolution


def test_products_count_once_for_each_turn_of_their_loop():
    def looped(x, weights):
        return jax.lax.scan(lambda x, _: (jax.numpy.tanh(x @ weights), None), x, length=7)

    traced = jax.make_jaxpr(looped)(np.ones((3, 5)), np.ones((5, 5)))
    assert operations(traced.jaxpr) == 7 * 2 * 3 * 5 * 5


def test_a_convolution_counts_its_kernel_at_each_place():
    convolution = Convolution.create(np.random.default_rng(0), 2, 5)
    traced = jax.make_jaxpr(lambda x: convolution(x))(np.ones((1, 4, 6, 2), np.float32))
    assert operations(traced.jaxpr) == 2 * (4 * 6) * (3 * 3 * 2 * 5)
